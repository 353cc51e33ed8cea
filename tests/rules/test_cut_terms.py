"""Cuts that one term suffers while another hides them, weights that lack a detach, and their correct look-alikes."""

import pytest
from programs import PRELUDE, assert_explained, assert_quiet, programs, run

HELPERS = """\
from torch.distributions import Bernoulli, Categorical, MultivariateNormal, Normal, kl_divergence
def train(optimizer, objective):
    for _ in range(4):
        loss = objective()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

FAULTS = """
=== adversarial term on a detached fake | graph-cut | adversarial | remove the .detach()
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(4):
    fake = G(x)
    update(d_opt, D(fake.detach()).mean() - D(x).mean())
    adversarial = -D(fake.detach()).mean()  # cause
    update(g_opt, adversarial + F.l1_loss(fake, x))
=== one detached copy for both steps | graph-cut | copy | use `fake` here
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(4):
    fake = G(x)
    copy = fake.detach()
    update(d_opt, D(copy).mean() - D(x).mean())
    adversarial = -D(copy).mean()  # cause
    update(g_opt, adversarial + F.l1_loss(fake, x))
=== one detached copy and a frozen discriminator | graph-cut | copy | use `fake` here
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(4):
    fake = G(x)
    copy = fake.detach()
    D.requires_grad_(True)
    update(d_opt, D(copy).mean() - D(x).mean())
    D.requires_grad_(False)
    adversarial = -D(copy).mean()  # cause
    update(g_opt, adversarial + F.l1_loss(fake, x))
=== the fake of the discriminator's step, made with grad mode off | graph-cut | fake | again for this loss
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(4):
    with torch.no_grad():
        fake = G(x)
    update(d_opt, D(fake).mean() - D(x).mean())
    adversarial = -D(fake).mean()  # cause
    update(g_opt, adversarial + F.l1_loss(G(x), x))
=== each term has its own backward call | graph-cut | adversarial
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(4):
    fake = G(x)
    update(d_opt, D(fake.detach()).mean() - D(x).mean())
    g_opt.zero_grad()
    adversarial = -D(fake.data).mean()  # cause
    adversarial.backward()
    F.l1_loss(fake, x).backward()
    g_opt.step()
=== perceptual term under no_grad | graph-cut | perceptual | grad mode on
net, vgg = mlp(4), mlp(3).requires_grad_(False)
def objective():
    out = net(x)
    with torch.no_grad():  # cause
        perceptual = F.mse_loss(vgg(out), vgg(x))
    return F.l1_loss(out, x) + 0.1 * perceptual
train(sgd(net), objective)
=== perceptual term with the wrong side detached | graph-cut | perceptual
net, vgg = mlp(4), mlp(3).eval()
def objective():
    out = net(x)
    perceptual = F.mse_loss(vgg(out).detach(), vgg(x))  # cause
    return F.l1_loss(out, x) + 0.1 * perceptual
train(sgd(net), objective)
=== a new leaf in the middle of a term | graph-cut | smooth
net = mlp(4)
def objective():
    out = net(x)
    again = out.detach().requires_grad_()  # cause
    smooth = (again[1:] - again[:-1]).abs().mean()
    return F.l1_loss(out, x) + smooth
train(sgd(net), objective)
=== a term through NumPy, wrapped to require grad | graph-cut | smooth | torch functions
net = mlp(4)
def objective():
    out = net(x)
    steps = np.diff(out.detach().numpy())  # cause
    smooth = torch.tensor(steps, requires_grad=True).square().mean()
    return F.l1_loss(out, x) + smooth
train(sgd(net), objective)
=== numbers and tensors in one sum() | graph-cut | extra
net = mlp()
def objective():
    out = net(x)
    extra = out.abs().mean().item()  # cause
    return sum([F.mse_loss(out, y), extra])
train(sgd(net), objective)
=== weight decay hides a detach | graph-cut | body
body, head = mlp(4), mlp()
def objective():
    fit = F.mse_loss(head(body(x).detach()), y)  # cause
    decay = sum(p.square().sum() for p in body.parameters())
    return fit + 1e-3 * decay
train(sgd(body, head), objective)
=== a KL term hides a detached code | graph-cut | encoder
encoder, decoder = mlp(8), mlp(4)
def objective():
    mu, logvar = encoder(x).chunk(2, 1)
    z = (mu + torch.randn_like(mu) * (logvar / 2).exp()).detach()  # cause
    kl = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    return F.mse_loss(decoder(z), x) + kl
train(sgd(encoder, decoder), objective)
=== sample() beside a KL term | graph-cut | z | rsample
encoder, decoder = mlp(8), mlp(4)
def objective():
    mu, log_std = encoder(x).chunk(2, 1)
    q = Normal(mu, log_std.exp())
    z = q.sample()  # cause
    return F.mse_loss(decoder(z), x) + kl_divergence(q, Normal(0.0, 1.0)).mean()
train(sgd(encoder, decoder), objective)
=== sample() with a floor under the scale, and a prior off zero | graph-cut | z | rsample
encoder, decoder = mlp(8), mlp(4)
def objective():
    mu, raw = encoder(x).chunk(2, 1)
    std = F.softplus(raw) + 1e-4
    z = Normal(mu, std).sample()  # cause
    return F.mse_loss(decoder(z), x) + ((mu - 1) ** 2 + std**2 - 2 * std.log()).mean()
train(sgd(encoder, decoder), objective)
=== sample() beside a sampled KL term | graph-cut | z | rsample
encoder, decoder = mlp(8), mlp(4)
def objective():
    mu, log_std = encoder(x).chunk(2, 1)
    q = Normal(mu, log_std.exp())
    z = q.sample()  # cause
    kl = (q.log_prob(z) - Normal(0.0, 1.0).log_prob(z)).sum(1)
    return (0.1 * kl - Normal(decoder(z), 1.0).log_prob(x).sum(1)).mean()
train(sgd(encoder, decoder), objective)
=== sample() of a multivariate normal | graph-cut | z | rsample
encoder, decoder = mlp(4), mlp(4)
def objective():
    mu = encoder(x)
    z = MultivariateNormal(mu, torch.eye(4)).sample()  # cause
    return F.mse_loss(decoder(z), x) + mu.square().mean()
train(sgd(encoder, decoder), objective)
=== sample() of Bayesian weights | graph-cut | weight | rsample
mu, rho = nn.Parameter(torch.zeros(4, 1)), nn.Parameter(torch.zeros(4, 1))
def objective():
    q = Normal(mu, F.softplus(rho))
    weight = q.sample()  # cause
    return F.mse_loss(x @ weight, y) + kl_divergence(q, Normal(0.0, 1.0)).sum()
train(torch.optim.SGD([mu, rho], 0.1), objective)
=== torch.normal beside a KL term | graph-cut | z | .rsample()
encoder, decoder = mlp(8), mlp(4)
def objective():
    mu, logvar = encoder(x).chunk(2, 1)
    z = torch.normal(mu, (logvar / 2).exp())  # cause
    return F.mse_loss(decoder(z), x) - 0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
train(sgd(encoder, decoder), objective)
=== discrete codes beside a KL term | graph-cut | z | log_prob
encoder, decoder = mlp(4), mlp(4)
def objective():
    q = Bernoulli(logits=encoder(x))
    z = q.sample()  # cause
    return F.mse_loss(decoder(z), x) + kl_divergence(q, Bernoulli(0.5)).mean()
train(sgd(encoder, decoder), objective)
=== soft actor-critic with sample() | graph-cut | action | rsample
actor, critic = mlp(4), mlp()
actor_opt, critic_opt = sgd(actor), sgd(critic)
for _ in range(4):
    update(critic_opt, F.mse_loss(critic(x), y))
    policy = Normal(actor(x), 1.0)
    action = policy.sample()  # cause
    update(actor_opt, (0.2 * policy.log_prob(action).sum(1, True) - critic(x + action.tanh())).mean())
=== soft actor-critic with sample() and a frozen critic | graph-cut | action | rsample
actor, critic = mlp(4), mlp().requires_grad_(False)
def objective():
    policy = Normal(actor(x), 1.0)
    action = policy.sample()  # cause
    return (0.2 * policy.log_prob(action).sum(1, True) - critic(action)).mean()
train(sgd(actor), objective)
=== rounded codes beside a rate term | graph-cut | code | straight-through
encoder, decoder = mlp(4), mlp(4)
def objective():
    latent = encoder(x)
    code = torch.round(4 * latent) / 4  # cause
    return F.mse_loss(decoder(code), x) + latent.abs().mean()
train(sgd(encoder, decoder), objective)
=== losses copied into a tensor for learned weights | graph-cut | tasks | torch.stack
net, scales = mlp(2), nn.Parameter(torch.zeros(2))
def objective():
    out = net(x)
    tasks = torch.tensor([out[:, 0].square().mean(), out[:, 1].abs().mean()])  # cause
    return F.mse_loss(out[:, :1], y) + (tasks * (-scales).exp() + scales).sum()
train(torch.optim.SGD([*net.parameters(), scales], 0.1), objective)
=== advantage | missing-detach | advantage | `advantage.detach()`
actor, critic = mlp(3), mlp()
def objective():
    policy = Categorical(logits=actor(x))
    action = policy.sample()
    advantage = y[:, 0] * action - critic(x)[:, 0]
    return (-policy.log_prob(action) * advantage).mean() + advantage.square().mean()  # cause
train(sgd(actor, critic), objective)
=== one step at a time, with a shared trunk | missing-detach | value | `(reward - value).detach()`
trunk, actor, critic = mlp(4), nn.Linear(4, 3), nn.Linear(4, 1)
def objective():
    losses = []
    for state in x:
        hidden = trunk(state)
        policy, value = Categorical(actor(hidden).softmax(0)), critic(hidden)
        action = policy.sample()
        reward = float(action.item())
        losses.append(-policy.log_prob(action) * (reward - value))  # cause
        losses.append((value - reward) ** 2)
    return torch.stack(losses).sum()
train(sgd(trunk, actor, critic), objective)
=== by hand, with actions from NumPy and one output layer | missing-detach | advantage
net = mlp(4)
def objective():
    logits, value = net(x).split([3, 1], 1)
    action = torch.tensor([[np.random.choice(3)] for _ in x])
    advantage = y - value
    chosen = logits.log_softmax(1).gather(1, action)
    return -(advantage * chosen).mean() + F.mse_loss(value, y)  # cause
train(sgd(net), objective)
=== normalised advantage in PPO | missing-detach | advantage
actor, critic = mlp(2), mlp()
with torch.no_grad():
    old = Normal(actor(x), 1.0)
    action = old.sample()
def objective():
    ratio = (Normal(actor(x), 1.0).log_prob(action) - old.log_prob(action)).sum(1, True).exp()
    value = critic(x)
    advantage = y - value
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)  # cause
    return -gain.mean() + F.mse_loss(value, y)
train(sgd(actor, critic), objective)
=== generalised advantages | missing-detach | gae
actor, critic = mlp(3), mlp()
def objective():
    probs, values = actor(x).softmax(1), critic(x)[:, 0]
    log_probs = probs.log().gather(1, probs.multinomial(1))
    loss = gae = 0
    for t in reversed(range(5)):
        gae = 0.9 * gae + y[t] + 0.9 * values[t + 1] - values[t]
        loss = loss - log_probs[t] * gae  # cause
    return loss + F.mse_loss(values, y[:, 0])
train(sgd(actor, critic), objective)
=== a Q-value, with no loss of its own | missing-detach | worth | a loss of its own
actor, critic = mlp(3), mlp(3)
def objective():
    policy = Categorical(logits=actor(x))
    action = policy.sample()
    worth = critic(x).gather(1, action[:, None])[:, 0]
    return -(policy.log_prob(action) * worth).mean()  # cause
train(sgd(actor, critic), objective)
=== a Gaussian density by hand | missing-detach | advantage
actor, critic = mlp(2), mlp()
def objective():
    mean = actor(x)
    action = Normal(mean, 1.0).sample()
    log_prob = -0.5 * (action - mean).square().sum(1, True)
    advantage = y - critic(x).relu()
    return -(log_prob * advantage).mean() + advantage.square().mean()  # cause
train(sgd(actor, critic), objective)
=== a helper that detaches for both players | graph-cut | adv | for this call only
G, D = mlp(4), nn.Linear(8,1)
g_opt, d_opt = sgd(G), sgd(D)
def judge(a, b):
    return D(torch.cat([a, b.detach()], 1))  # cause
for _ in range(4):
    fake = G(x)
    update(d_opt, judge(x, fake).mean() - judge(x, x).mean())
    adv = -judge(x, fake).mean()
    update(g_opt, adv + F.l1_loss(fake, x))
=== a derivative without a graph in a residual | graph-cut | residual | create_graph
u = mlp(); k = nn.Parameter(torch.ones(()))
def objective():
    m = x.clone().requires_grad_()
    out = u(m)
    (g,) = torch.autograd.grad(out.sum(), m, retain_graph=True)  # cause
    residual = (g[:, :1] + k*out).square().mean()
    return F.mse_loss(u(x), y) + residual
train(torch.optim.SGD([*u.parameters(), k], .1), objective)
=== a number that is passed to a helper | graph-cut | out
net = mlp(4)
def combine(a, b): return a + 0.1*b
def objective():
    out = net(x)
    return combine(F.l1_loss(out, x), out.square().mean().item())  # cause
train(sgd(net), objective)
=== a constant likelihood beside a KL term | graph-cut | q | rsample
enc = mlp()
def objective():
    q = Normal(enc(x), 1.0)
    return F.mse_loss(q.sample(), y) + kl_divergence(q, Normal(0.,1.)).mean()  # cause
train(sgd(enc), objective)
=== categorical codes beside an entropy | graph-cut | z | gumbel_softmax
enc, dec = mlp(4), mlp(4)
def objective():
    logits = enc(x)
    z = torch.distributions.OneHotCategorical(logits=logits).sample()  # cause
    return F.mse_loss(dec(z), x) + (logits.softmax(1)*logits.log_softmax(1)).sum(1).mean()
train(sgd(enc,dec), objective)
=== a learned baseline | missing-detach | b
actor, b = mlp(3), nn.Parameter(torch.zeros(()))
def objective():
    l = actor(x); a = torch.multinomial(l.softmax(1), 1)[:,0]
    return (F.cross_entropy(l, a, reduction="none")*(y[:,0]-b)).mean() + (y-b).square().mean()  # cause
train(torch.optim.SGD([*actor.parameters(), b], .1), objective)
=== two long terms on one line | graph-cut | fake
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(4):
    fake = G(x)
    update(d_opt, D(fake.detach()).mean() - D(x).mean())
    loss = 0.001 * F.smooth_l1_loss(D(fake.data), y, beta=0.5) + 0.999 * F.smooth_l1_loss(fake, x, beta=0.5)  # cause
    update(g_opt, loss)
"""

CORRECT = """
=== GAN with a pixel term, a gradient penalty and feature matching
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(4):
    fake = G(x)
    mixed = ((x + fake) / 2).detach().requires_grad_()
    (slope,) = torch.autograd.grad(D(mixed).sum(), mixed, create_graph=True)
    update(d_opt, D(fake.detach()).mean() - D(x).mean() + (slope.norm(dim=1) - 1).square().mean())
    update(g_opt, D(x).mean() - D(fake).mean() + F.l1_loss(fake, x) + F.l1_loss(D[0](fake), D[0](x).detach()))
=== GAN whose one loss is backpropagated for each player
G, D = mlp(4), mlp()
g_opt, d_opt = sgd(G), sgd(D)
def losses():
    fake = G(x)
    return D(fake.detach()).mean() - D(x).mean(), F.l1_loss(fake, x)
for _ in range(4):
    for opt in (g_opt, d_opt):
        update(opt, sum(losses()))
=== SimSiam with a probe and weight decay
encoder, predictor, probe = mlp(4), mlp(4), mlp()
def objective():
    one, two = encoder(x), encoder(x + 0.1)
    agreement = F.cosine_similarity(predictor(one), two.detach()).mean()
    decay = sum(p.norm() for p in encoder.parameters())
    return F.mse_loss(probe(one.detach()), y) - agreement + 1e-3 * decay
train(sgd(encoder, predictor, probe), objective)
=== vector quantisation
encoder, decoder, book = mlp(4), mlp(4), nn.Embedding(5, 4)
def objective():
    z = encoder(x)
    code = book(torch.cdist(z, book.weight).argmin(1))
    recon = F.mse_loss(decoder(z + (code - z).detach()), x)
    return recon + F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
train(sgd(encoder, decoder, book), objective)
=== soft actor-critic with a learned temperature
actor, critic, log_alpha = mlp(4), mlp(), nn.Parameter(torch.zeros(()))
actor_opt, critic_opt, alpha_opt = sgd(actor), sgd(critic), torch.optim.SGD([log_alpha], 0.1)
for _ in range(4):
    acted = Normal(actor(x), 1.0).sample()
    update(critic_opt, F.mse_loss(critic(acted), y))
    policy = Normal(actor(x), 1.0)
    action = policy.rsample()
    log_prob = policy.log_prob(action).sum(1, True)
    update(actor_opt, (log_alpha.exp() * log_prob - critic(action)).mean())
    update(alpha_opt, -(log_alpha * (log_prob.detach() - 4)).mean())
=== an actor and a critic in one loss, on stored actions
actor, critic = mlp(4), mlp()
def objective():
    stored = Normal(actor(x), 1.0).sample()
    return F.mse_loss(critic(stored), y) - critic(Normal(actor(x), 1.0).rsample()).mean()
train(sgd(actor, critic), objective)
=== REINFORCE whose draw also feeds a critic
actor, critic = mlp(4), mlp()
def objective():
    policy = Normal(actor(x), 1.0)
    action = policy.sample()
    worth = critic(action)
    actor_loss = -(policy.log_prob(action).sum(1, True) * worth.detach()).mean()
    return actor_loss + F.mse_loss(worth, y) - 0.01 * policy.entropy().mean()
train(sgd(actor, critic), objective)
=== REINFORCE with one return, whose draws are fed back
actor, reader = mlp(4), mlp()
def objective():
    state, total = x[0], 0
    for _ in range(3):
        policy = Normal(actor(state), 1.0)
        state = policy.sample()
        total = total + policy.log_prob(state).sum()
    miss = reader(state).square().sum()
    return total * miss.item() + miss
train(sgd(actor, reader), objective)
=== REINFORCE by hand with torch.normal
actor, critic = mlp(4), mlp()
def objective():
    mean = actor(x)
    action = torch.normal(mean, 1.0)
    return ((action - mean).square() * y).mean() + F.mse_loss(critic(action), y)
train(sgd(actor, critic), objective)
=== a score-function VAE
encoder, decoder = mlp(4), mlp(4)
def objective():
    q = Bernoulli(logits=encoder(x))
    z = q.sample()
    cost = (decoder(z) - x).square().sum(1)
    return (cost + cost.detach() * q.log_prob(z).sum(1)).mean() + kl_divergence(q, Bernoulli(0.5)).mean()
train(sgd(encoder, decoder), objective)
=== DiCE
encoder, decoder = mlp(4), mlp(4)
def objective():
    q = Normal(encoder(x), 1.0)
    z = q.sample()
    log_q = q.log_prob(z)
    return ((log_q - log_q.detach()).exp() * (x - decoder(z))).mean()
train(sgd(encoder, decoder), objective)
=== straight-through draws
encoder, decoder = mlp(4), mlp(4)
def objective():
    q = Bernoulli(logits=encoder(x))
    z = q.sample() + q.probs - q.probs.detach()
    return F.mse_loss(decoder(z), x) + kl_divergence(q, Bernoulli(0.5)).mean()
train(sgd(encoder, decoder), objective)
=== a forecaster that is fed its own draws
net = mlp(4)
def objective():
    state, loss = x, 0
    for _ in range(3):
        forecast = Normal(net(state), 1.0)
        loss = loss - forecast.log_prob(x).mean()
        state = forecast.sample()
    return loss
train(sgd(net), objective)
=== a generator's tokens for a discriminator
generator, embed, judge = mlp(3), nn.Embedding(3, 4), mlp()
def objective():
    logits = generator(x)
    tokens = Categorical(logits=logits).sample()
    return F.cross_entropy(logits, torch.arange(6) % 3) + F.mse_loss(judge(embed(tokens)), y)
train(sgd(generator, embed, judge), objective)
=== rounded pseudo-labels, and rounding with a straight-through estimator
net, decoder = mlp(4), mlp(4)
def objective():
    out = net(x)
    agreement = F.binary_cross_entropy_with_logits(decoder(x), out.sigmoid().round())
    return agreement + F.mse_loss(decoder(out - out.detach() + out.round()), x)
train(sgd(net, decoder), objective)
=== the critic's gradient from the actor's loss is cleared
actor, critic = mlp(3), mlp()
actor_opt, critic_opt = sgd(actor), sgd(critic)
for _ in range(4):
    policy = Categorical(logits=actor(x))
    action = policy.sample()
    update(actor_opt, -(policy.log_prob(action) * (y - critic(x))[:, 0]).mean())
    update(critic_opt, F.mse_loss(critic(x), y))
=== focal, gated and uncertainty-weighted losses in a run that also draws
net, gate, scale = mlp(3), mlp(), nn.Parameter(torch.zeros(()))
def objective():
    labels = torch.multinomial(torch.ones(3), 6, True)
    miss = F.cross_entropy(net(x), labels, reduction="none")
    trust = gate(x)[:, 0].sigmoid()
    focal = (1 - net(x).softmax(1)[range(6), labels]) * miss
    return (focal + (1 - trust) * miss + trust + (-scale).exp() * miss + scale).mean()
train(torch.optim.SGD([*net.parameters(), *gate.parameters(), scale], 0.1), objective)
=== entropy terms by hand, and the expected value of a discrete policy
actor, critic = mlp(3), mlp(3)
def objective():
    logits = actor(x)
    log_prob = Categorical(logits=logits).log_prob(logits.softmax(1).multinomial(1)[:, 0])
    entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1) - log_prob.exp() * log_prob
    soft = (logits.softmax(1) * (logits.log_softmax(1) - critic(x).detach())).sum(1)
    return (soft - log_prob * y[:, 0] - entropy).mean() + F.mse_loss(critic(x), x[:, :3])
train(sgd(actor, critic), objective)
=== distillation from a teacher that trains beside its student
teacher, student = mlp(3), mlp(3)
def objective():
    taught = teacher(x)
    target = taught.detach().softmax(1)
    kl = (target * target.log()).sum() - (target * student(x).log_softmax(1)).sum()
    return F.cross_entropy(taught, torch.arange(6) % 3) + kl
train(sgd(teacher, student), objective)
=== carried state that is wrapped anew
cell, state = nn.GRUCell(4, 4), torch.zeros(6, 4)
opt = sgd(cell)
for _ in range(4):
    state = cell(x, torch.tensor(state, requires_grad=True))
    update(opt, F.mse_loss(state, x))
=== returns that are copied into a tensor
net = mlp()
def objective():
    values = net(x)[:, 0]
    returns = torch.tensor([1 + 0.9 * value for value in values[1:]])
    return F.mse_loss(values[:-1], returns) + values.square().mean()
train(sgd(net), objective)
=== wake-sleep
q, p = mlp(4), mlp(4)
def objective():
    z = Normal(q(x), 1.0).sample()
    wake = -Normal(p(z), 1.0).log_prob(x).mean()
    z0 = torch.randn(6,4); dream = Normal(p(z0), 1.0).sample()
    return wake - Normal(q(dream), 1.0).log_prob(z0).mean()
train(sgd(q,p), objective)
=== REINFORCE with a squashed draw
a1 = mlp(4)
def objective():
    p = Normal(a1(x), 1.0); u = p.sample()
    lp = (p.log_prob(u) - torch.log(1-u.tanh()**2+1e-6)).sum(1)
    return -(lp * 2.5).mean()
train(sgd(a1), objective)
=== gates made with 1 - x
net, h = mlp(3), mlp()
def objective():
    lab = torch.tensor(np.random.choice(3, 6))
    ce = F.cross_entropy(net(x), lab, reduction="none")
    s = h(x)[:,0]; lam = s.sigmoid()
    return (lam*(1-lam)*ce + (1 - F.softplus(s))*ce + ce/ s.exp() + (1-s.tanh())*ce).mean()
train(sgd(net,h), objective)
=== symmetric divergences
net, h = mlp(3), mlp(3)
def objective():
    np.random.choice(3)
    p, q = net(x).softmax(1), h(x).softmax(1)
    return ((p - q)*(p.log() - q.log())).sum() + ((p - 0.5*q) * h(x).log_softmax(1)).sum()
train(sgd(net,h), objective)
=== learned labels
net, h = mlp(3), nn.Embedding(6,3)
def objective():
    np.random.choice(3)
    return -(net(x).log_softmax(1) * h(torch.arange(6))).sum(1).mean()
train(sgd(net,h), objective)
=== a probe on a further draw
enc, dec, c = mlp(4), mlp(4), mlp()
def objective():
    q = Normal(enc(x), 1.0)
    return F.mse_loss(dec(q.rsample()), x) + kl_divergence(q, Normal(0.,1.)).mean() + F.mse_loss(c(q.sample()), y)
train(sgd(enc,dec,c), objective)
=== an old action as a baseline
actor, Q = mlp(4), mlp()
ao, qo = sgd(actor), sgd(Q)
for _ in range(4):
    with torch.no_grad(): a = actor(x) + .1
    update(qo, F.mse_loss(Q(a), y))
    update(ao, -(Q(actor(x)) - Q(a)).mean())
=== a derivative in a detached target
net = mlp()
def objective():
    time = x.clone().requires_grad_()
    out = net(time)
    (slope,) = torch.autograd.grad(out.sum(), time, retain_graph=True)
    return (out - (y - slope[:, :1]).detach()).square().mean()
train(sgd(net), objective)
=== a learned mix of two losses in a run that also draws
net, alpha = mlp(3), nn.Parameter(torch.tensor(0.5))
def objective():
    labels = torch.multinomial(torch.ones(3), 6, True)
    return (1 - alpha) * F.cross_entropy(net(x), labels) + alpha * net(x).square().mean()
train(torch.optim.SGD([*net.parameters(), alpha], 0.1), objective)
"""


@pytest.mark.parametrize(("body", "expected"), programs(FAULTS))
def test_fault(body, expected):
    result = run(body, prelude=PRELUDE + HELPERS)
    assert result.error is None
    assert_explained(result, *expected)


@pytest.mark.parametrize(("body", "expected"), programs(CORRECT))
def test_correct_program(body, expected):
    assert_quiet(run(body, prelude=PRELUDE + HELPERS))
