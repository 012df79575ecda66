"""PyTorch Geometric: a GCN counts the communities of generated graphs, in batches of any size."""

import itertools

import harness
import torch
import torch.nn.functional as F
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GCNConv, global_mean_pool
from torch_geometric.utils import degree, stochastic_blockmodel_graph

CLASSES, FEATURES, WIDTH = 4, 16, 128


def graph(label):
    """A node's features are its community's and much noise, so it must ask its neighbours."""
    blocks = label + 1
    community = (torch.arange(int(torch.randint(30, 90, ()))) % blocks).sort().values
    chances = torch.full((blocks, blocks), 0.01).fill_diagonal_(0.1 * blocks)
    edges = stochastic_blockmodel_graph(community.bincount(), chances)
    kinds = 1 + torch.randperm(FEATURES - 1)[:blocks]
    x = F.one_hot(kinds[community], FEATURES) + 0.5 * torch.randn(len(community), FEATURES)
    x[:, 0] = degree(edges[0], len(community)).log1p()
    return Data(x=x, edge_index=edges, y=torch.tensor([label]))


class GCN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(GCNConv(n, WIDTH) for n in (FEATURES, WIDTH, WIDTH))
        self.head = MLP([WIDTH, WIDTH, CLASSES], dropout=0.2)

    def forward(self, data):
        x = data.x
        for layer in self.layers:
            x = layer(x, data.edge_index).relu()
        return self.head(global_mean_pool(x, data.batch))


args = harness.start(steps=512)
seed_everything(0)
graphs = [graph(n % CLASSES) for n in range(2304)]
seed_everything(args.seed)
train = DataLoader(graphs[256:], batch_size=64, shuffle=True)
model = GCN()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

batches = itertools.chain.from_iterable(itertools.repeat(train))
total = 0.0
for step, data in enumerate(itertools.islice(batches, args.steps), 1):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(data), data.y)
    loss.backward()
    optimizer.step()
    total += loss.item()
    if step % len(train) == 0:
        print(f"epoch {step // len(train)}: loss {total / len(train):.4f}")
        total = 0.0

model.eval()
with torch.no_grad():
    logits = torch.cat([model(data) for data in DataLoader(graphs[:256], batch_size=64)])
labels = torch.cat([data.y for data in graphs[:256]])
accuracy = (logits.argmax(1) == labels).float().mean().item()
harness.finish("held-out loss", F.cross_entropy(logits, labels), accuracy=accuracy)
