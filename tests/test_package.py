from tests.support import run_python


def test_every_public_name_is_an_attribute_from_its_first_use_on():
    script = """
import torch, pointattn
assert set(pointattn.__all__) <= set(dir(pointattn)) and not hasattr(pointattn, "missing")

@torch.compile(fullgraph=True, backend="eager")
def attend(x, xyz):
    return pointattn.functional.point_attention(x, x, x, position=pointattn.Position(xyz, xyz, xyz[0, 0]))

x = torch.ones(1, 4, 1, 8)
assert attend(x, torch.rand(1, 4, 3)).allclose(x)
print(*(getattr(pointattn, name).__name__.removeprefix("pointattn.") for name in pointattn.__all__))
"""
    assert run_python("-c", script) == "Packing Position compat functional models nn use_backend\n"
