"""One training step on clouds of different sizes, batched as Pointcept and as PyG do it."""

import torch

from pointattn import Packing, compat, nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = torch.tensor([700, 250, 1100], device=device)
xyz, features = torch.rand(2050, 3, device=device), torch.randn(2050, 32, device=device)

# Both libraries join the clouds along one axis. Pointcept marks each cloud's end, and PyG each point's cloud.
offset = lengths.cumsum(0)  # Pointcept: data["offset"], beside data["coord"] and data["feat"]
batch = torch.repeat_interleave(lengths)  # PyG: data.batch, beside data.pos and data.x

# Build one Packing for each batch, and give it to every layer.
packing = Packing.from_offset(offset)
print("Pointcept:", packing)
print("PyG:      ", Packing.from_batch(batch))

nearby = compat.PointTransformerLayer(32, 32, nsample=16, padding="zeros").to(device)
whole_cloud = nn.PointAttention(32, heads=4, position_bias=True).to(device)
x = features + nearby([xyz, features, packing])  # `offset` would do too, as in Pointcept
out = whole_cloud(x, xyz, packing)
out.square().mean().backward()
print("result:", tuple(out.shape))

# No cloud sees another. In training, BatchNorm's statistics would be shared by the batch.
whole_cloud.eval()
together = whole_cloud(x, xyz, packing)[700:950]
alone = whole_cloud(x[None, 700:950], xyz[None, 700:950])[0]
print(f"largest difference from the second cloud run alone: {(together - alone).abs().max():.1e}")
