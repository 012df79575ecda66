"""The statements that a random step is made of.

Each leaves `a`, `b` and `c` as tensors with one row a sample and four columns, and `loss` as a
scalar, so any of them can be left out or put under a condition. `P` and `Q` stand for one of those
three, `W` for a weight, `NUMBER` for a float and `INDEX` for a column. A line of its own with `--`
separates two statements.
"""


def _split(text):
    return [statement.strip("\n") for statement in text.split("\n--\n")]


MODELS = [
    "nn.Linear(4, 4)",
    "nn.Linear(4, 4)",
    "nn.Sequential(nn.Linear(4, 4), nn.Tanh())",
    "nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.1))",
    "nn.Sequential(nn.Linear(4, 4), nn.SiLU(inplace=True))",
]
RANDOM_MODELS = ["nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.25))"]
# A large `eps` keeps a gradient that is only rounding error from becoming a whole step.
OPTIMIZERS = [
    "SGD(WEIGHTS, 0.05)",
    "SGD(WEIGHTS, 0.05)",
    "SGD(WEIGHTS, 0.05, momentum=0.5, weight_decay=0.01)",
    "Adam(WEIGHTS, 0.02, eps=1e-2)",
    "AdamW(WEIGHTS, 0.02, eps=1e-2, foreach=True)",
    "RMSprop(WEIGHTS, 0.01, eps=1e-1)",
]
WEIGHTS = ["gain", "gain", "head.weight", "head.bias", "first"]
NUMBERS = ["0.5", "0.5", "0.25", "(0.1 * i)", "(1 / (i + 2))", "(0.5 if i < 6 else 2.0)"]
INDICES = ["0", "2", "-1", "i % 4"]

ARITHMETIC = _split("""
P = Q.tanh()
--
P = head(Q)
--
P = net(Q)
--
P = P * gain + Q
--
P = P + Q * NUMBER
--
P = Q.detach() * NUMBER
--
P = Q.clone()
--
P = Q
--
P = Q.contiguous().to(x.dtype)
--
P = Q.t().contiguous().t()
--
P = Q.reshape(-1).view(len(x), 4)
--
P = Q[:, INDEX, None].expand(-1, 4)
--
P = Q[:, [3, 1, 0, INDEX]]
--
P = torch.cat([P[:, : i % 5], Q[:, i % 5 :]], 1)
--
P = torch.where(Q > 0, P, x).softmax(1)
--
P = Q / len(x) + buffer
--
P = Q @ head.weight.t()
--
loss = loss + P.square().mean()
--
loss = loss + (P * Q).sin().sum() * NUMBER
--
loss = loss + W.square().sum() * 0.01
""")

READS = _split("""
say(P.sum().item())
--
say(loss.item())
--
say(P.tolist(), f"{loss:.3f}")
--
if P.mean() > 0:
    P = Q.sin()
--
if loss > 1.5:
    loss = loss * 0.5
else:
    say("small")
--
while P.abs().max() > 1.5:
    P = P * 0.5
--
loss = loss + P[Q > 0].sum() * 0.1
--
P = P + Q[int(Q[:, 0].argmax())]
--
P = P * float(Q.detach().mean())
--
see(P)
--
see(loss, W)
--
see(W.grad)
--
say(P.requires_grad, P.is_leaf, P.grad_fn is None, P is Q)
--
say(P.untyped_storage().data_ptr() == Q.untyped_storage().data_ptr())
--
hold(P)
--
hold(P[1:], P.detach(), Q)
--
hold(W.detach(), W.grad)
--
see(copy.deepcopy(P.detach()))
--
see(in_thread(lambda: P.detach() * 2))
--
P = in_thread(lambda: Q.tanh())
--
say(P.detach().numpy().sum())
--
P = P + torch.from_numpy(np.tanh(Q.detach().numpy()))
--
say(W.detach().numpy().sum())
""")

CONTAINERS = _split("""
parts = {"left": P[:, :2], "right": Q[:, 2:]}
P = torch.cat([parts[key] for key in sorted(parts, reverse=True)], 1)
--
P = torch.stack([row * NUMBER for row in Q.unbind(1)], 1)
--
values, places = Q.max(1)
hold(places)
P = P - values[:, None]
--
history.append(loss.detach())
see(torch.stack(history[-2:]))
--
P.tag = i
say(P.sum().item(), P.tag, weakref.ref(P)() is P)
--
try:
    P = P.view(7, -1)
except RuntimeError:
    say("no such view")
--
try:
    P = Q.cos()
    if i % 3 == 0:
        raise Skip
    Q = P * 2
except Skip:
    say("skipped")
finally:
    see(P)
--
try:
    say(F.cross_entropy(P, labels + 9 * (i == 7)).item())
except IndexError:
    say("bad label")
""")

WRITES = _split("""
P.mul_(NUMBER)
--
P += Q.sin()
--
P = P + 1
P[:, INDEX] = Q[:, 0]
--
P = Q * 2
view = P[:, :2]
say(P.sum().item())
view.mul_(NUMBER)
--
P = Q * 2
view = P[1]
say(view.sum().item())
P.add_(x)
loss = loss + view.sum() * 0.1
--
P = P * 1
P[Q > 0] = 0.5
--
P = Q + 1
P.data.mul_(0.5)
--
P = Q + 1
P.detach()[0].zero_()
--
with torch.no_grad():
    P = head(Q)
--
with torch.no_grad():
    P.clamp_(-1, 1)
--
with torch.inference_mode():
    see(head(P))
--
x.mul_(0.5)
--
x[:, INDEX] = P.detach()[:, 0]
--
buffer.mul_(0.5).add_(P.detach().mean(0))
--
buffer[INDEX] += 0.25
--
buffer_tail.copy_(P.detach()[0, 2:])
--
see(buffer_tail)
--
P = P + shared
array[INDEX] += 0.25
--
shared.add_(P.detach().mean(0), alpha=0.1)
say(array.tolist())
--
P = Q + 1
P.detach().numpy()[0] = 0.5
--
say(buffer.numpy().tolist())
""")

CARRIED = _split("""
P = P + kept["plain"]
kept["plain"] = Q.detach().mean(0).tanh()
--
kept["plain"] = Q.detach()[0]
--
kept["plain"] += 0.1 * P.detach()[0]
--
kept["total"] = kept["total"] + loss.detach()
--
P = P + kept["graph"]
kept["graph"] = gain + 1
--
kept["graph"] = kept["graph"] * 0.5 + gain
P = P + kept["graph"]
--
kept["graph"] = P.mean(0)
--
P = P * kept["graph"].detach()
--
kept["loss"] = loss
""")

AUTOGRAD = _split("""
P = Scale.apply(Q, say)
--
if P.requires_grad:
    P.register_hook(lambda gradient: say("hook") or gradient * 0.5)
--
P = head(Q)
P.register_hook(see)
--
if P.requires_grad:
    P.retain_grad()
    hold(P)
--
handles.append(W.register_hook(lambda gradient: say("weight hook") or gradient * 0.5))
--
handles.append(W.register_post_accumulate_grad_hook(lambda weight: see(weight.grad)))
--
handles.append(head.register_forward_hook(lambda _, args, out: say("forward hook") or out * 0.5))
--
handles.append(net.register_forward_pre_hook(lambda _, args: see(args[0])))
--
while handles:
    handles.pop().remove()
--
see(*torch.autograd.grad(loss, [W], retain_graph=True, allow_unused=True))
--
if P.requires_grad:
    see(*torch.autograd.grad(loss, [P], retain_graph=True, allow_unused=True))
--
leaf = P.detach().requires_grad_()
(slope,) = torch.autograd.grad(head(leaf).tanh().sum(), leaf, create_graph=True)
loss = loss + slope.square().mean()
--
P = Q.detach().clone().requires_grad_()
hold(P)
--
x.requires_grad_()
loss = loss + head(x).sin().mean()
--
loss.backward(retain_graph=True)
--
head(P.detach()).square().mean().backward()
--
P.backward(torch.ones_like(P), retain_graph=True)
--
loss.backward(inputs=[W], retain_graph=True)
--
P = checkpoint(lambda t: head(t).tanh(), Q, use_reentrant=False)
--
P = checkpoint(lambda t: head(t.sin()).tanh(), say("block") or Q, use_reentrant=False)
--
P = checkpoint(lambda t: say("block") or head(t).tanh(), Q * gain, use_reentrant=True)
--
spoilt = head(P.detach()).exp()
spoilt.add_(1)
try:
    spoilt.sum().backward()
except RuntimeError:
    say("a saved tensor was written")
""")

RANDOM = _split("""
P = F.dropout(Q, 0.25)
--
P = P + 0.1 * torch.randn_like(Q)
--
P = P * torch.rand(4)
--
P = P * torch.bernoulli(Q.detach().sigmoid())
--
P = checkpoint(lambda t: F.dropout(head(t), 0.25).tanh(), Q, use_reentrant=False)
""")

LEAVING = _split("""
raise Skip
--
return P
""")

ON_GRADIENTS = _split("""
see(nn.utils.clip_grad_norm_([first, gain, *head.parameters()], NUMBER))
--
nn.utils.clip_grad_value_([first, gain], 0.1)
--
if W.grad is not None:
    W.grad.mul_(NUMBER)
--
if W.grad is not None:
    W.grad = W.grad.sign() * 0.1
--
if W.grad is not None:
    W.grad.data.add_(W.data, alpha=0.1)
--
W.grad = None
--
if W.grad is not None and not W.grad.isfinite().all():
    return None
--
once = head(x.detach()).tanh().sum()
once.backward()
try:
    once.backward()
except RuntimeError:
    say("the graph is freed")
""")

ON_WEIGHTS = _split("""
W.data.mul_(0.9)
--
W.data = W.data * 0.9
--
W.data -= 0.01
--
with torch.no_grad():
    W.clamp_(-0.4, 0.4)
--
with torch.no_grad():
    buffer.lerp_(gain, NUMBER)
--
gain_alias.add_(0.01)
--
see(gain_alias)
--
optimizers[0].param_groups[0]["lr"] = 0.05 / (i + 2)
--
head.bias.requires_grad_(i % 2 == 0)
--
net.train(i % 2 == 0)
--
with torch.no_grad():
    see(net(x))
--
optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
--
head.load_state_dict({name: t * 0.9 for name, t in head.state_dict().items()})
--
kept["array"] = W.detach().numpy()
--
say(kept["array"].tolist())
--
see(*optimizers[0].state.get(first, {}).values())
""")
