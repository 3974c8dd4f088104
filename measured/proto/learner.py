"""Q(lambda) on the true simulator: which network makes most of a step?"""
import sys, time, json, pickle
import jax, jax.numpy as jnp, numpy as np, optax, haiku as hk, gymnax
from worldmodel.runtime.devices import compiler_options
from worldmodel.maths.kernels import patches
from worldmodel.maths.returns import lambda_returns, value_of
o = dict(game="Breakout", net="ego", r=4, k=2, w=128, L=2, lr=1e-3, lam=.8, eps=.05, E=128, H=16, mb=8, ep=1, steps=1e6, seed=100, hist=0, gamma=.99, c=16, save=0, duel=0, wd=0., abs=1, traj=0, wat=0, e0=1., os=.01, half=0.)
for a_ in sys.argv[1:]:
    k_, v_ = a_.split("="); o[k_] = type(o[k_])(v_)
globals().update(o)
env, ep_ = gymnax.make(game + "-MinAtar"); A = env.num_actions; C = env.obs_shape[-1]
anchors = dict(Breakout=[0, 1, 2], SpaceInvaders=[0, 5, 4], Asterix=[0, 3, 1], Freeway=[0, 2, 3])[game][:k if isinstance(k, int) else o["k"]]
def net_(x):
    B = len(x); ln = lambda y: jax.nn.relu(hk.RMSNorm(-1)(y)); parts = [x.reshape(B, -1)] * abs
    if "conv" in net:
        p = patches(x, 3); parts = [ln(hk.Linear(c)(p.reshape(-1, p.shape[-1]))).reshape(B, -1)]
    if "ego" in net:
        pad = jnp.pad(x, [(0, 0), (r, r), (r, r), (0, 0)]).reshape(B, 10 + 2 * r, -1); D = x.shape[-1]
        for a in anchors:
            m = x[..., a].reshape(B, -1); i = m.argmax(1)
            crop = jax.vmap(lambda g, i: jax.lax.dynamic_slice(g, (i // 10, i % 10 * D), (2 * r + 1, (2 * r + 1) * D)))(pad, i)
            parts.append(crop.reshape(B, -1) * m.max(1)[:, None])
    y = ln(sum(hk.Linear(w, w_init=hk.initializers.TruncatedNormal(.03))(p) for p in parts))
    for _ in range(L - 1): y = ln(hk.Linear(w)(y))
    q = hk.Linear(A, w_init=hk.initializers.TruncatedNormal(os))(y)
    return q - q.mean(1, keepdims=True) + hk.Linear(1)(y) if duel else q
f = hk.without_apply_rng(hk.transform(net_))
def feat(obs, h):
    return jnp.concatenate([obs, h], -1) if hist else obs
def trace(h, obs, nxt, d):
    return jnp.where(d[:, None, None, None], 0, jnp.maximum(h * .75, jnp.abs(nxt - obs).max(-1, keepdims=True)))
N = int(steps // (E * H * 10)); opt = optax.chain(optax.clip_by_global_norm(10), optax.adamw((lambda n: lr / (1 + n / half)) if half else lr, weight_decay=wd))
def play(p, s, key, e):
    st, obs, h = s; k1, k2, k3 = jax.random.split(key, 3); n = len(obs); x = feat(obs, h); q = f.apply(p, x)
    a = jnp.where(jax.random.uniform(k1, (n,)) < e, jax.random.randint(k2, (n,), 0, A), q.argmax(1))
    nxt, st, rew, *d, info = jax.vmap(env.step, (0, 0, 0, None))(jax.random.split(k3, n), st, a, ep_)
    d = d[0] | d[-1]
    return (st, nxt, trace(h, obs, nxt, d)), (x, a, rew, d, (q.max(1), q.argmax(1) == a))
def start(key, n):
    obs, st = jax.vmap(env.reset, (0, None))(jax.random.split(key, n), ep_); return st, obs, jnp.zeros((n, 10, 10, 1))
def it(c_, key):
    p, avg, os_, s, t = c_; k1, k2 = jax.random.split(key); e = jnp.maximum(eps, e0 - t / N)
    s, (x, a, rew, d, (v, gr)) = jax.lax.scan(lambda s, k: play(p, s, k, e), s, jax.random.split(k1, H))
    v = jnp.concatenate([v[1:], f.apply(p, feat(*s[1:])).max(1)[None]])
    R = lambda_returns(rew, gamma * (1 - d), v, lam * jnp.roll(gr, -1, 0) if wat else lam); data = jax.tree.map(lambda z: z.reshape(-1, *z.shape[2:]), (x, a, R))
    def up(c_, i):
        p, avg, os_ = c_; x, a, R = jax.tree.map(lambda z: z[i], data)
        u, os_ = opt.update(jax.grad(lambda p: jnp.square(value_of(f.apply(p, x), a) - R).mean())(p), os_, p); p = optax.apply_updates(p, u)
        return (p, optax.incremental_update(p, avg, .01), os_), None
    idx = jnp.concatenate([jax.random.permutation(k, E * H).reshape(mb, -1) for k in jax.random.split(k2, ep)])
    if traj: idx = (jax.random.randint(k2, (mb * ep, E // mb, 1), 0, E) + E * jnp.arange(H)).reshape(mb * ep, -1)
    (p, avg, os_), _ = jax.lax.scan(up, (p, avg, os_), idx)
    return (p, avg, os_, s, t + 1), None
jit = lambda g: jax.jit(g, compiler_options=compiler_options(jax.devices()[0]))
run = jit(lambda c_, key: jax.lax.scan(it, c_, jax.random.split(key, N))[0])
@jit
def ev(p, key):
    _, (rew, d) = jax.lax.scan(lambda s, k: (lambda s, y: (s, y[2:4]))(*play(p, s, k, .003)), start(key, 32), jax.random.split(key, 2500 if game == "Freeway" else 1000))
    return (rew * (jnp.cumsum(d, 0) - d == 0)).sum(0).mean()
@jit
def collect(p, key, e):
    def one(s, key):
        st, obs, last = s; k1, k2, k3, k4, k5 = jax.random.split(key, 5); q = f.apply(p, obs[None])[0]
        a = jnp.where(jax.random.uniform(k1) < e, jnp.where(jax.random.uniform(k5) < .7, last, jax.random.randint(k2, (), 0, A)), q.argmax())
        nxt, st, rew, d, _ = env.step_env(k3, st, a, ep_); tr = st.time >= ep_.max_steps_in_episode; o0, s0 = env.reset(k4, ep_)
        st, ob = jax.tree.map(lambda u, v: jnp.where(d | tr, u, v), (s0, o0), (st, nxt))
        return (st, ob, a), (obs > 0, a, rew, nxt > 0, d & ~tr, tr)
    o0, s0 = env.reset(key, ep_)
    return jax.lax.scan(one, (s0, o0, jnp.int32(0)), jax.random.split(key, 6000))[1]
key = jax.random.key(seed); s = start(key, E); p = f.init(key, feat(*s[1:])); c_ = (p, p, opt.init(p), s, jnp.float32(0)); out = []; ts = []; rows = []
for i in range(10):
    if save: rows.append(collect(c_[1], jax.random.fold_in(key, 50 + i), .05 if i else 1.))
    t = time.process_time(); c_ = jax.block_until_ready(run(c_, jax.random.fold_in(key, i))); ts.append(time.process_time() - t)
    if i % 2: out.append(round(float(ev(c_[1], jax.random.fold_in(key, 99 + i))), 1))
if save: pickle.dump(jax.device_get((jax.tree.map(lambda *x: jnp.concatenate(x), *rows), collect(c_[1], jax.random.key(7), .05), A)), open(f"/tmp/{game}.pkl", "wb"))
line = f"{' '.join(sys.argv[1:])}: {out} {np.median(ts) / (N * E * H) * 1e6:.0f} us"
print(line); open("/work/main/measured/proto/learner.txt", "a").write(line + "\n")
