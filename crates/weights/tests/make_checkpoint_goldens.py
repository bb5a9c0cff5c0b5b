"""Write matrices as ModelOpt and compressed-tensors export them, with the values that each decodes.

Needs torch, safetensors, nvidia-modelopt and compressed-tensors.
"""

from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export.unified_export_hf import _export_quantized_weight
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file

DATA = Path(__file__).parent / "data"
SMALL, BLOCKS = (6, 64), (256, 256)
# The tensors that a tool saves for one layer, and the weights that they stand for.
Export = tuple[dict[str, torch.Tensor], torch.Tensor]


def layer(rows: int, cols: int) -> torch.nn.Linear:
    """Magnitudes vary by row and column, so that a misplaced scale shows."""
    linear = torch.nn.Linear(cols, rows, bias=False)
    ramp = torch.linspace(1, 5, rows)[:, None] * torch.linspace(1, 3, cols)
    linear.weight.data = torch.randn(rows, cols) * ramp * 0.01
    return linear


def saved(linear: torch.nn.Module) -> dict[str, torch.Tensor]:
    state = linear.state_dict().items()
    return {name: value.clone() for name, value in state if "quantizer" not in name}


def modelopt(config: dict, shape: tuple[int, int]) -> Export:
    model = torch.nn.Sequential(layer(*shape))
    mtq.quantize(model, config, lambda model: model(torch.randn(4, shape[1])))
    linear = model[0]
    # Simulated NVFP4 needs a GPU, so its values come from the package's own unpacking.
    is_nvfp4 = config is mtq.NVFP4_DEFAULT_CFG
    values = None if is_nvfp4 else linear.weight_quantizer(linear.weight)
    _export_quantized_weight(linear, torch.float32)
    if values is None:
        values = NVFP4QTensor(shape, torch.float32, linear.weight.data).dequantize(
            scale=linear.weight_scale,
            double_scale=linear.weight_scale_2,
            block_sizes={-1: 16},
        )
    return saved(linear), values


def compressed_tensors(preset: str, shape: tuple[int, int]) -> Export:
    linear = layer(*shape)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    ct.initialize_module_for_quantization(linear, scheme)
    for name, parameter in linear.named_parameters():
        if name.startswith("input"):
            parameter.data.fill_(0 if name.endswith("zero_point") else 1)
    rows, cols = (*linear.weight_scale.shape, 1)[:2]
    groups = linear.weight.data.reshape(rows, shape[0] // rows, cols, -1)
    low, high = groups.amin((1, 3)), groups.amax((1, 3))
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = generate_gparam(low.min(), high.max())
        linear.weight_global_scale.data = global_scale
    scale, zero = calculate_qparams(low, high, scheme.weights, global_scale)
    linear.weight_scale.data = scale.reshape(linear.weight_scale.shape)
    linear.weight_zero_point.data = zero.reshape(linear.weight_scale.shape)
    compress_module(linear)
    tensors = saved(linear)
    decompress_module(linear)
    return tensors, linear.weight.data


def write(tool: str, exports: dict[str, Export]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    expected: dict[str, torch.Tensor] = {}
    for name, (state, values) in exports.items():
        tensors |= {f"{name}.{key}": value for key, value in state.items()}
        # A large matrix keeps every 51st row: some of each block.
        step = 1 if len(values) <= SMALL[0] else 51
        expected[f"{name}.weight"] = values[::step].detach().contiguous()
    save_file(tensors, DATA / f"{tool}.safetensors")
    save_file(expected, DATA / f"{tool}.expected.safetensors")


def main() -> None:
    torch.manual_seed(0)
    write(
        "modelopt",
        {
            "tensor": modelopt(mtq.FP8_DEFAULT_CFG, SMALL),
            "channel": modelopt(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, SMALL),
            "block": modelopt(mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, BLOCKS),
            "nvfp4": modelopt(mtq.NVFP4_DEFAULT_CFG, SMALL),
        },
    )
    write(
        "compressed-tensors",
        {
            "tensor": compressed_tensors("FP8", SMALL),
            "channel": compressed_tensors("FP8_DYNAMIC", SMALL),
            "block": compressed_tensors("FP8_BLOCK", BLOCKS),
            "nvfp4": compressed_tensors("NVFP4", SMALL),
        },
    )


if __name__ == "__main__":
    main()
