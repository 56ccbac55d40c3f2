"""The check that the C kernels and Triton's interpreter share."""

import torch

from precisionwrap.packed.formats import RUN


def assert_widens_as_eager(launch, format, file_dtype, out_dtype, device, runs=2077):
    """Scales from zero and subnormals to the dtype's largest, in tensors that are aligned to nothing."""
    generator, info = torch.Generator().manual_seed(0), torch.finfo(file_dtype)
    exponents = torch.tensor([info.tiny * info.eps / 4, info.max], dtype=torch.float64).log2()
    scales = torch.logspace(*exponents, runs + 1, base=2, dtype=torch.float64).clamp(max=info.max)
    scales = scales.to(device, file_dtype)[1:]
    codes = torch.randint(256, (runs * format.code_bytes + 1,), generator=generator, dtype=torch.uint8)
    codes = codes.where((codes != 128) | (format.name != "int8"), 0).to(device)[1:]  # no weight packs to -128
    padded = torch.full((runs * RUN + 2,), 7, dtype=out_dtype, device=device)
    launch(codes, scales, padded[1:-1])
    expected = format.unpack(codes.cpu(), scales.cpu(), out_dtype)
    assert torch.equal(padded[1:-1].cpu().clone().view(torch.int16), expected.view(torch.int16))
    assert padded[0] == padded[-1] == 7
