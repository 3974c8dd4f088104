import lzma,pickle,numpy as np,re,os
T=dict(CartPole='CP',Acrobot='Ac',MountainCar='MC',Catch='Ca',PanFlute='PF',ProcMaze='PM',Pendulum='Pe',MountainCarContinuous='MCC',Inventory='In')
def load(l,t):
    f=f'/work/main/measured/F{l}-{t}-0.pkl.xz'
    return pickle.load(lzma.open(f)) if os.path.exists(f) else None
def reach(r,goal):
    m=r['metrics']; ok=np.flatnonzero(np.nanmean(m['score'],1)>=goal-1e-6*abs(goal)); s=np.asarray(m['steps']); s=s[:,0] if s.ndim>1 else s
    return s[ok[0]] if len(ok) else None
for name,t in T.items():
    c=load('none',t); goal=c['metrics']['score'][-3:].mean(); n=reach(c,goal); lo,hi=c['config']['eval']['reference_scores']; row=[]
    for l in('auto','latent','rssm'):
        r=load(l,t)
        if r is None: row+=['not measured','']; continue
        k=reach(r,goal); g=(r['metrics']['score'][-3:].mean()-goal)/(hi-lo)
        row+=['never' if k is None else f'{k/n:.2f}', '0.00' if abs(g)<.005 else f'{g:+.2f}'.replace('-','−')]
    print(f'|{name}|{goal:.3g}|{n}|'+'|'.join(row)+'|')
