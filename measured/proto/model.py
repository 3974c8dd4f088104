"""The grid model on recorded play."""
import sys, time, pickle
import jax, jax.numpy as jnp, numpy as np, optax, haiku as hk
from worldmodel.runtime.devices import compiler_options
from worldmodel.maths.kernels import patches
o = dict(game="Breakout", D=32, P=12, Q=16, G=64, kc=8, K=23, lr=4e-3, n=8000, B=32, pr=1, wd=.01, seed=100, tau=.1, floor=.02, pos=1, blocks=1, b2=.99, norm=0, al=1., side=3, share=.5)
for a_ in sys.argv[1:]:
    k_, v_ = a_.split("="); o[k_] = type(o[k_])(v_)
globals().update(o)
train, test, A = pickle.load(open(f"/tmp/{game}.pkl", "rb")); C = train[0].shape[-1]; MASK = 2**24 - 1
def prep(d):
    obs, a, r, nxt, te, tr = d; h = np.zeros(obs.shape, np.int32); ah = np.zeros((len(a), A), np.int32); x = y = 0
    for t in range(len(a)):
        h[t] = x = (x * 2 + obs[t]) & MASK; ah[t] = y = (y * 2 + (np.arange(A) == a[t])) & MASK
        if te[t] or tr[t] or t % 6000 == 5999: x = y = 0
    return tuple(map(jnp.asarray, (h, ah, nxt, r, te, te | tr)))
train, test = prep(train), prep(test)
bits = lambda x, k: ((x[..., None] >> jnp.arange(k)) & 1).astype(jnp.float32).reshape(*x.shape[:-1], -1)
def lin(u, x, s=1., b=0.):
    return hk.Linear(u, w_init=hk.initializers.VarianceScaling(s), b_init=hk.initializers.Constant(b))(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], u)
relu = jax.nn.relu
nrm = lambda x: hk.RMSNorm(-1)(x) if norm else x
around = lambda x, s=3: patches(jnp.pad(x, [(0, 0), (s // 2,) * 2, (s // 2,) * 2, (0, 0)]), s)
anyof = lambda x, ax: jax.lax.reduce(x, 0, jax.lax.bitwise_or, ax)
def context(x, g):
    """Rows, columns and the whole, from cells x and the whole's earlier summary."""
    rows, cols = x.max(2), x.max(1)
    g = g + lin(G, relu(lin(G, jnp.concatenate([relu(g), rows.max(1)], -1), 2.)))
    eye = jnp.broadcast_to(jnp.eye(10), (len(x), 10, 10)) * pos
    r, c = (lin(D, relu(lin(D, jnp.concatenate([y, eye], -1), 2.) + lin(D, relu(g))[:, None]), .3) for y in (rows, cols))
    return r[:, :, None] + c[:, None], g
def trunk(h, ah):
    frame = (h & 1).astype(jnp.float32); ch = h ^ (h >> 1)
    ev = jnp.concatenate([anyof(ch & h, (1, 2)), anyof(ch & ~h, (1, 2))], -1)
    count = frame.sum((1, 2)); act = bits(ah, 1)
    g = lin(G, jnp.concatenate([bits(ev, K), bits(ah, 8), bits(anyof(ah, (1,))[:, None], K)], -1), .5) + lin(G, jnp.concatenate([jnp.log1p(count), 1 / (1 + count), 2 * act], -1))
    x = lin(D, around(jnp.concatenate([frame, jnp.full_like(frame[..., :1], .3)], -1), side), 8.)
    if kc: x += lin(D, bits(ch, kc), .5)
    x = relu(nrm(x + lin(D, act, .5)[:, None, None]))
    for i in range(blocks):
        ctx, g = context(x[..., -Q:], g)
        y = relu(nrm(lin(D, around(x[..., :P]), 2.) + lin(D, x) + ctx))
        x = relu(x + lin(D, y))
    ctx, g = context(x[..., -Q:], g)
    x = relu(nrm(lin(D, x, 2.) + ctx + lin(D, frame, 2.)))
    out = lin(3 * C, x, .1)
    return x, out[..., :C] - 5, (out[..., C:] - 9).reshape(len(x), -1)
def head(x, marg, z):
    """z: 0 for none, else 1 + index into [10, 10, 2C]."""
    on, i = z > 0, jnp.maximum(z - 1, 0); cell, kind = i // (2 * C), i % (2 * C); B = len(x)
    dy, dx = (jnp.clip(jnp.arange(10)[None] - p[:, None], -2, 2) + 2 for p in (cell // 10, cell % 10))
    e = jax.nn.one_hot(kind, 2 * C) * on[:, None]; src = x.reshape(B, 100, D)[jnp.arange(B), cell] * on[:, None]
    t = lin(10 * D, relu(lin(D, e, 8.) + lin(D, src)), 1.).reshape(B, 10, D) * on[:, None, None]
    y = relu(lin(D, x, 2.) + jnp.take_along_axis(t[:, :5], dy[..., None], 1)[:, :, None] + jnp.take_along_axis(t[:, 5:], dx[..., None], 1)[:, None])
    flip = marg + lin(C, y, .1)
    known = (jnp.arange(100 * C)[None] == (cell * C + kind % C)[:, None]).reshape(flip.shape) & on[:, None, None, None]
    flip = jnp.where(known, jnp.where(kind >= C, 20., -20.)[:, None, None, None], flip)
    return flip, lin(2, relu(lin(G, y.max((1, 2)), 2.)), .1, -3.)
T, Hd = (hk.without_apply_rng(hk.transform(f)) for f in (trunk, head))
bce = optax.sigmoid_binary_cross_entropy
def losses(p, rows):
    h, ah, nxt, r, te, _ = rows; B = len(r); x, marg, prior = T.apply(p[0], h, ah); flips = nxt != (h & 1)
    s = bce(marg, 1. * flips).reshape(B, -1); i = s.argmax(1); v = flips.reshape(B, -1)[jnp.arange(B), i]
    z = jnp.where(s.max(1) > tau, 1 + i // C * 2 * C + i % C + C * v, 0)
    flip, out = Hd.apply(p[1], x, jax.lax.stop_gradient(marg), z)
    zl = optax.softmax_cross_entropy_with_integer_labels(jnp.pad(prior, [(0, 0), (1, 0)]), z)
    return jnp.stack([s.sum(1), zl, bce(flip, 1. * flips).sum((1, 2, 3)), bce(out[:, 0], 1. * (r > 0)), bce(out[:, 1], 1. * te)], 1), out
def step(p, h, ah, key):
    x, marg, prior = T.apply(p[0], h, ah); k1, k2 = jax.random.split(key); B = len(h)
    w = jnp.exp(jnp.minimum(prior, 50)); cum = jnp.cumsum(w.reshape(B, 100, -1).sum(-1), 1); tot = cum[:, -1]; u = jax.random.uniform(k1, (3, B))
    cell = jnp.minimum((cum < (u[0] * tot)[:, None]).sum(1), 99); cw = jnp.cumsum(w.reshape(B, 100, -1)[jnp.arange(B), cell], 1)
    kind = jnp.minimum((cw < (u[1] * cw[:, -1])[:, None]).sum(1), 2 * C - 1); pe = tot / (1 + tot)
    z = jnp.where((u[2] < pe) & (pe > floor), 1 + cell * 2 * C + kind, 0)
    flip, out = Hd.apply(p[1], x, marg, z)
    us = jnp.clip(jax.random.uniform(k2, (B, 100 * C)), floor, 1 - floor).reshape(flip.shape) if floor < .5 else .5
    return ((h & 1) > 0) ^ (us < jax.nn.sigmoid(flip)), out
jit = lambda g: jax.jit(g, compiler_options=compiler_options(jax.devices()[0]))
key = jax.random.key(seed); h0, a0 = train[0][:1], train[1][:1]; p0 = T.init(key, h0, a0); p = (p0, Hd.init(key, *T.apply(p0, h0, a0)[:2], jnp.zeros(1, int)))
opt = optax.chain(optax.clip_by_global_norm(5.), optax.adamw(optax.warmup_cosine_decay_schedule(0, lr, 100, n, lr / 10), b2=b2, weight_decay=wd)); M = len(train[0])
@jit
def fit(c, key, data):
    def many(c, key):
        p, os_, prio = c; q = (1 - share) / M + share * prio / prio.sum() if pr else jnp.full(M, 1 / M)
        idx = jnp.searchsorted(jnp.cumsum(q), jax.random.uniform(key, (10, B)) * .99999)
        def one(c, i):
            p, os_ = c; w = (1 / (M * q[i])) ** al
            def f(p):
                l = losses(p, jax.tree.map(lambda x: x[i], data))[0].sum(1); return (w * l).mean(), l
            g, l = jax.grad(f, has_aux=True)(p); u, os_ = opt.update(g, os_, p)
            return (optax.apply_updates(p, u), os_), l
        (p, os_), l = jax.lax.scan(one, (p, os_), idx)
        return (p, os_, prio.at[idx.ravel()].set(jnp.minimum(l.ravel(), 5.))), None
    return jax.lax.scan(many, c, jax.random.split(key, n // 40))[0]
@jit
def dream(p, i, key, data):
    def f(c, t):
        h, ah, alive, ok = c; ah = (ah * 2 + (data[1][i + t] & 1)) & MASK; x, out = step(p, h, ah, jax.random.fold_in(key, t))
        ok &= (x == data[2][i + t]).all((1, 2, 3)) | ~alive
        return ((h * 2 + x) & MASK, ah, alive & ~data[5][i + t], ok), (ok.mean(), x.sum((1, 2)).mean(0), data[2][i + t].sum((1, 2)).mean(0), ((out[:, 0] > 0) != (data[3][i + t] > 0)).mean(), ((out[:, 1] > 0) != data[4][i + t]).mean())
    return jax.lax.scan(f, (data[0][i], data[1][i] >> 1, i >= 0, i >= 0), jnp.arange(15))[1]
c = (p, opt.init(p), jnp.full(M, 1.)); ts = []; ev = jit(lambda p, rows: losses(p, rows)[0].mean(0)); curve = []
for j in range(4):
    t = time.process_time(); c = jax.block_until_ready(fit(c, jax.random.fold_in(key, j), train)); ts.append(time.process_time() - t)
    l = np.mean([ev(c[0], jax.tree.map(lambda x: x[i:i + 500], test)) for i in range(0, 6000, 500)], 0); curve.append(round(float(l[0]), 4))
ds, td = [], []
for j in range(16):
    t = time.process_time(); ds.append(jax.device_get(dream(c[0], jnp.arange(128) * 46 + 3 * j, jax.random.fold_in(key, j), test))); td.append(time.process_time() - t)
ok, n1, n2, re, te = (np.mean(x, 0) for x in zip(*ds)); np.set_printoptions(precision=4, suppress=True, linewidth=200)
line = f"{' '.join(sys.argv[1:])}: {curve} {l} exact1 {ok[0]:.4f} 15 {ok[-1]:.3f} r {re[0]:.4f} t {te[0]:.4f} counts {n1[-1].round(2)} {n2[-1].round(2)} train {np.median(ts) / (n / 4 * B) * 1e6:.0f} step {np.median(td) / 128 / 15 * 1e6:.0f} us"
print(line); open("/work/main/measured/proto/model.txt", "a").write(line + "\n"); pickle.dump(jax.device_get(c[0]), open(f"/tmp/{game}-model.pkl", "wb"))
