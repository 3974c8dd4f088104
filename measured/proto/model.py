"""The grid model on recorded play."""

import pickle
import sys
import time

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from worldmodel.runtime.devices import compiler_options

o = dict(
    game="Breakout",
    D=32,
    P=12,
    Q=16,
    G=64,
    kc=8,
    K=23,
    lr=4e-3,
    n=8000,
    B=32,
    pr=1,
    wd=0.01,
    seed=100,
    tau=0.1,
    floor=0.02,
    pos=1,
    blocks=1,
    b2=0.99,
    norm=0,
    al=1.0,
    side=3,
    share=0.5,
    prof=0, lines=0, ray=0, place=0,
    mix="shift",
)
for a_ in sys.argv[1:]:
    k_, v_ = a_.split("=")
    o[k_] = type(o[k_])(v_)
globals().update(o)
train, test, A = pickle.load(open(f"/tmp/{game}.pkl", "rb"))
C = train[0].shape[-1]
MASK = 2**24 - 1


def prep(d):
    obs, a, r, nxt, te, tr = d
    h = np.zeros(obs.shape, np.int32)
    ah = np.zeros((len(a), A), np.int32)
    x = y = 0
    for t in range(len(a)):
        h[t] = x = (x * 2 + obs[t]) & MASK
        ah[t] = y = (y * 2 + (np.arange(A) == a[t])) & MASK
        if te[t] or tr[t] or t % 6000 == 5999:
            x = y = 0
    return tuple(map(jnp.asarray, (h, ah, nxt, r, te, te | tr)))


train, test = prep(train), prep(test)
bar = jax.lax.optimization_barrier
bits = lambda x, k: (
    ((x[None] >> jnp.arange(k).reshape(-1, *[1] * x.ndim)) & 1).astype(jnp.float32).reshape(-1, *x.shape[1:])
)


class L(hk.Module):
    def __call__(self, u, x, s=1.0, b=0.0):
        w = hk.get_parameter("w", (u, len(x)), init=hk.initializers.TruncatedNormal((s / len(x)) ** 0.5 * 1.14))
        y = w @ x.reshape(len(x), -1)
        if b is not None:
            y += hk.get_parameter("b", (u, 1), init=hk.initializers.Constant(b))
        return y.reshape(u, *x.shape[1:])


lin = lambda *a: L()(*a)
relu = jax.nn.relu
nrm = lambda x: x * jax.lax.rsqrt(jnp.square(x).mean(0, keepdims=True) + 1e-3) if norm else x


def around(x, s=3):
    p = bar(jnp.pad(x, [(0, 0), (s // 2,) * 2, (s // 2,) * 2, (0, 0)]))
    return jnp.concatenate([bar(p[:, i : i + 10, j : j + 10]) for i in range(s) for j in range(s)])


def moved(x, sign):
    offs = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    return jnp.concatenate(
        [
            bar(jax.lax.pad(y, 0.0, [(0, 0, 0), (sign * i, -sign * i, 0), (sign * j, -sign * j, 0), (0, 0, 0)]))
            for y, (i, j) in zip(jnp.split(x, 8), offs)
        ]
    )


shift = jax.custom_vjp(lambda x: moved(x, 1))
shift.defvjp(lambda x: (moved(x, 1), None), lambda _, g: (moved(g, -1),))
anyof = lambda x, ax: jax.lax.reduce(x, 0, jax.lax.bitwise_or, ax)
cat = jnp.concatenate


def context(x, g):
    rows, cols = x.max(2), x.max(1)
    g = g + lin(G, relu(lin(G, cat([relu(g), rows.max(1)]), 2.0)))
    eye = jnp.broadcast_to(jnp.eye(10)[..., None], (10, 10, x.shape[-1])) * pos
    if lines:
        wide = lambda y: cat([jnp.pad(y, [(0, 0), (lines, lines), (0, 0)])[:, i:i + 10] for i in range(2 * lines + 1)])
        rows, cols = wide(rows), wide(cols)
    r, c = (lin(D, relu(lin(D, cat([y, eye]), 2.0) + lin(D, relu(g))[:, None]), 0.3) for y in (rows, cols))
    return r[:, :, None] + c[:, None], g


last = lambda h: h.transpose(3, 1, 2, 0)


def trunk(h, ah):
    h, ah = bar(last(h)), ah.T
    frame = (h & 1).astype(jnp.float32)
    ch = h ^ (h >> 1)
    ev = cat([anyof(ch & h, (1, 2)), anyof(ch & ~h, (1, 2))])
    count = frame.sum((1, 2))
    act = bits(ah, 1)
    g = lin(G, cat([bits(ev, K), bits(ah, 8), bits(anyof(ah, (0,))[None], K)]), 0.5) + lin(
        G, cat([jnp.log1p(count), 1 / (1 + count), 2 * act])
    )
    x = lin(D, around(cat([frame, jnp.full_like(frame[:1], 0.3)]), side), 8.0, None)
    if ray:
        U = np.triu(np.ones((10, 10), "f"), 1)
        x += lin(D, jnp.minimum(cat([jnp.einsum(e, m, frame) for e in ("ij,cjkb->cikb", "ij,ckjb->ckib") for m in (U, U.T)]), 1), 1.0, None)
    if kc:
        x += lin(D, bits(ch, kc), 0.5, None)
    x = relu(nrm(x + lin(D, act, 0.5)[:, None, None]))
    for i in range(blocks):
        ctx, g = context(x[-Q:], g)
        near = around(x[:P]) if mix == "conv" else shift(x) if mix == "shift" else shift(lin(D, x, 1.0, None))
        y = relu(nrm(lin(D, near, 2.0, None) + lin(D, x, 1.0, None) + ctx))
        x = relu(x + lin(D, y))
    ctx, g = context(x[-Q:], g)
    x = relu(nrm(lin(D, x, 2.0, None) + ctx + lin(D, frame, 2.0, None)))
    return x, lin(C, x, 0.1, -5.0), lin(2 * C, x, 0.1, -9.0).reshape(-1, x.shape[-1])


def head(x, marg, z):
    """z: 0 for none, else 1 + index into [2C, 10, 10]."""
    on, i = z > 0, jnp.maximum(z - 1, 0)
    kind, cell = i // 100, i % 100
    B = len(z)
    dy, dx = (
        jax.nn.one_hot(jnp.clip(jnp.arange(10)[:, None] - p[None], -2, 2) + 2, 5, axis=0)
        for p in (cell // 10, cell % 10)
    )
    e = jax.nn.one_hot(kind, 2 * C, axis=0)
    src = (x * (dy[2][:, None] * dx[2][None])[None]).sum((1, 2))
    t = (lin(10 * D, relu(lin(D, e, 8.0) + lin(D, src)), 1.0) * on).reshape(2, 5, D, 1, B)
    y = relu(lin(D, x, 2.0) + (t[0] * dy[:, None]).sum(0)[:, :, None] + (t[1] * dx[:, None]).sum(0)[:, None])
    flip = marg + lin(C, y, 0.1)
    known = (jnp.arange(100 * C)[:, None] == (i % (100 * C))[None]).reshape(flip.shape) & on
    flip = jnp.where(known, jnp.where(kind >= C, 20.0, -20.0), flip)
    return flip, lin(2, relu(lin(G, y.max((1, 2)), 2.0)), 0.1, -3.0).T


T, Hd = (hk.without_apply_rng(hk.transform(f)) for f in (trunk, head))
bce = optax.sigmoid_binary_cross_entropy


def losses(p, rows):
    h, ah, nxt, r, te, _ = rows
    B = len(r)
    x, marg, prior = T.apply(p[0], h, ah)
    flips = bar(last(1.0 * (nxt != (h & 1))))
    s = bce(marg, flips).reshape(-1, B)
    i = s.argmax(0)
    v = flips.reshape(-1, B)[i, jnp.arange(B)] > 0
    z = jnp.where(s.max(0) > tau, 1 + i + 100 * C * v, 0)
    flip, out = Hd.apply(p[1], x, jax.lax.stop_gradient(marg), z)
    zl = jnp.log1p(jnp.exp(jnp.minimum(prior, 60)).sum(0)) - jnp.where(z > 0, prior[z - 1, jnp.arange(B)], 0)
    return jnp.stack(
        [s.sum(0), zl, bce(flip, flips).sum((0, 1, 2)), bce(out[:, 0], 1.0 * (r > 0)), bce(out[:, 1], 1.0 * te)], 1
    ), out


def step(p, h, ah, key):
    x, marg, prior = T.apply(p[0], h, ah)
    k1, k2 = jax.random.split(key)
    B = len(h)
    w = jnp.exp(jnp.minimum(prior, 50)).reshape(2 * C, 100, B)
    cum = np.tril(np.ones((100, 100), "f")) @ w.sum(0)
    tot = cum[-1]
    u = jax.random.uniform(k1, (3, B))
    cell = jnp.minimum((cum < u[0] * tot).sum(0), 99)
    cw = jnp.cumsum(w[:, cell, jnp.arange(B)], 0)
    kind = jnp.minimum((cw < u[1] * cw[-1]).sum(0), 2 * C - 1)
    pe = tot / (1 + tot)
    z = jnp.where((u[2] < pe) & (pe > floor), 1 + kind * 100 + cell, 0)
    flip, out = Hd.apply(p[1], x, marg, z)
    us = jnp.clip(jax.random.uniform(k2, (100 * C, B)), floor, 1 - floor).reshape(flip.shape) if floor < 0.5 else 0.5
    return ((h & 1) > 0) ^ last(us < jax.nn.sigmoid(flip)), out


jit = lambda g: jax.jit(g, compiler_options=compiler_options(jax.devices()[0]))
key = jax.random.key(seed)
h0, a0 = train[0][:1], train[1][:1]
p0 = T.init(key, h0, a0)
p = (p0, Hd.init(key, *T.apply(p0, h0, a0)[:2], jnp.zeros(1, int)))
opt = optax.chain(
    optax.clip_by_global_norm(5.0),
    optax.adamw(optax.warmup_cosine_decay_schedule(0, lr, 100, n, lr / 10), b2=b2, weight_decay=wd),
)
M = len(train[0])


@jit
def fit(c, key, data):
    def many(c, key):
        p, os_, prio = c
        q = (1 - share) / M + share * prio / prio.sum() if pr else jnp.full(M, 1 / M)
        idx = jnp.searchsorted(jnp.cumsum(q), jax.random.uniform(key, (10, B)) * 0.99999)

        def one(c, i):
            p, os_ = c
            w = (1 / (M * q[i])) ** al

            def f(p):
                l = losses(p, jax.tree.map(lambda x: x[i], data))[0].sum(1)
                return (w * l).mean(), l

            g, l = jax.grad(f, has_aux=True)(p)
            u, os_ = opt.update(g, os_, p)
            return (optax.apply_updates(p, u), os_), l

        (p, os_), l = jax.lax.scan(one, (p, os_), idx)
        return (p, os_, prio.at[idx.ravel()].set(jnp.minimum(l.ravel(), 5.0))), None

    return jax.lax.scan(many, c, jax.random.split(key, n // 40))[0]


@jit
def dream(p, i, key, data):
    def f(c, t):
        h, ah, alive, ok = c
        ah = (ah * 2 + (data[1][i + t] & 1)) & MASK
        x, out = step(p, h, ah, jax.random.fold_in(key, t))
        ok &= (x == data[2][i + t]).all((1, 2, 3)) | ~alive
        return ((h * 2 + x) & MASK, ah, alive & ~data[5][i + t], ok), (
            ok.mean(),
            x.sum((1, 2)).mean(0),
            data[2][i + t].sum((1, 2)).mean(0),
            ((out[:, 0] > 0) != (data[3][i + t] > 0)).mean(),
            ((out[:, 1] > 0) != data[4][i + t]).mean(),
        )

    return jax.lax.scan(f, (data[0][i], data[1][i] >> 1, i >= 0, i >= 0), jnp.arange(15))[1]


c = (p, opt.init(p), jnp.full(M, 1.0))
ts = []
ev = jit(lambda p, rows: losses(p, rows)[0].mean(0))
curve = []
if prof:
    import collections
    import glob
    import gzip
    import json
    import shutil

    for name, fn, per in (
        ("fit", lambda: fit(c, key, train), n / 4 * B),
        ("dream", lambda: dream(p, jnp.arange(128), key, test), 128 * 15),
    ):
        jax.block_until_ready(fn())
        t = time.process_time()
        jax.block_until_ready(fn())
        print(name, (time.process_time() - t) / per * 1e6)
        shutil.rmtree("/tmp/tr", True)
        with jax.profiler.trace("/tmp/tr"):
            jax.block_until_ready(fn())
        d = collections.defaultdict(list)
        for e in json.load(gzip.open(glob.glob("/tmp/tr/**/*.trace.json.gz", recursive=True)[0]))["traceEvents"]:
            if "hlo_op" in e.get("args", {}) and not e["name"].startswith(("while", "call")):
                d[e["name"]].append(e["dur"])
        d = {k: np.median(v) * len(v) / per for k, v in d.items()}
        kinds = collections.Counter()
        for k, v in d.items():
            kinds[k.split(".")[0]] += v
        print([(k, int(v)) for k, v in kinds.most_common(14)])
        print([(k, int(v)) for k, v in collections.Counter(d).most_common(14)])
    sys.exit()
for j in range(4):
    t = time.process_time()
    c = jax.block_until_ready(fit(c, jax.random.fold_in(key, j), train))
    ts.append(time.process_time() - t)
    l = np.mean([ev(c[0], jax.tree.map(lambda x: x[i : i + 500], test)) for i in range(0, 6000, 500)], 0)
    curve.append(round(float(l[0]), 4))
ds, td = [], []
for j in range(60):
    t = time.process_time()
    ds.append(jax.device_get(dream(c[0], jnp.arange(32) * 184 + 3 * j, jax.random.fold_in(key, j), test)))
    td.append(time.process_time() - t)
ok, n1, n2, re, te = (np.mean(x, 0) for x in zip(*ds))
np.set_printoptions(precision=4, suppress=True, linewidth=200)
line = f"{' '.join(sys.argv[1:])}: {curve} {l} exact1 {ok[0]:.4f} 15 {ok[-1]:.3f} r {re[0]:.4f} t {te[0]:.4f} counts {n1[-1].round(2)} {n2[-1].round(2)} train {np.median(ts) / (n / 4 * B) * 1e6:.0f} step {np.median(td) / 32 / 15 * 1e6:.0f} us"
print(line)
open("/work/main/measured/proto/model.txt", "a").write(line + "\n")
pickle.dump(jax.device_get(c[0]), open(f"/tmp/{game}-model.pkl", "wb"))
