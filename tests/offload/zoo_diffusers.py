"""The zoo's architectures from diffusers."""

import torch

from tests.offload.zoo_architecture import Architecture, images


def _model(kind, inputs, config, **traits):
    return Architecture("diffusers", lambda diffusers: getattr(diffusers, kind)(**config), inputs, **traits)


def _noisy():
    return {"sample": images(8, channels=4), "timestep": torch.tensor([3, 700])}


def _latents():
    return {"hidden_states": images(8, channels=4), "timestep": torch.tensor([3, 700])}


def _prompt():
    return {"encoder_hidden_states": torch.randn(2, 5, 24)}


def _pooled_prompt():
    return _prompt() | {"pooled_projections": torch.randn(2, 12)}


def _flux_inputs():
    positions = {"img_ids": torch.rand(9, 3) * 3, "txt_ids": torch.zeros(5, 3)}
    return {"hidden_states": torch.randn(2, 9, 4), "timestep": torch.rand(2)} | positions | _pooled_prompt()


_BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
_UNET = _BLOCKS | {"in_channels": 4, "out_channels": 4, "attention_head_dim": 8}
_UNET_2D = _UNET | {
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}
_UNET_CONDITION = _UNET | {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 24,
}
_KL = _BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_DC = {
    "latent_channels": 4,
    "attention_head_dim": 8,
    **dict.fromkeys(["encoder_block_types", "decoder_block_types"], ("ResBlock", "EfficientViTBlock")),
    **dict.fromkeys(["encoder_block_out_channels", "decoder_block_out_channels"], (16, 32)),
    **dict.fromkeys(["encoder_layers_per_block", "decoder_layers_per_block"], (1, 1)),
    **dict.fromkeys(["encoder_qkv_multiscales", "decoder_qkv_multiscales"], ((), (5,))),
}
_WAN = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
_TRANSFORMER = {"in_channels": 4, "num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_PATCHES = _TRANSFORMER | {"out_channels": 4, "sample_size": 8, "patch_size": 2}
_JOINT = {"joint_attention_dim": 24, "pooled_projection_dim": 12}
_FLUX = _TRANSFORMER | _JOINT | {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)}
_SD3 = _PATCHES | _JOINT | {"caption_projection_dim": 32, "pos_embed_max_size": 8, "qk_norm": "rms_norm"}
_SANA = _PATCHES | {
    "num_cross_attention_heads": 2,
    "cross_attention_head_dim": 16,
    "cross_attention_dim": 32,
    "caption_channels": 24,
}
_AURA_FLOW = {
    **{key: value for key, value in _PATCHES.items() if key != "num_layers"},
    "num_mmdit_layers": 1,
    "num_single_dit_layers": 1,
    "joint_attention_dim": 24,
    "caption_projection_dim": 32,
    "pos_embed_max_size": 16,
}

DIFFUSERS = {
    "diffusers-unet": _model("UNet2DModel", _noisy, _UNET_2D, channels_last=True),
    "diffusers-unet_condition": _model("UNet2DConditionModel", lambda: _noisy() | _prompt(), _UNET_CONDITION),
    "diffusers-autoencoder_kl": _model("AutoencoderKL", lambda: images(16), _KL),
    "diffusers-autoencoder_dc": _model("AutoencoderDC", lambda: images(16), _DC),
    "diffusers-wan_vae": _model("AutoencoderKLWan", lambda: torch.randn(1, 3, 5, 8, 8), _WAN),
    "diffusers-dit": _model(
        "DiTTransformer2DModel", lambda: _latents() | {"class_labels": torch.tensor([1, 2])}, _PATCHES
    ),
    "diffusers-flux": _model("FluxTransformer2DModel", _flux_inputs, _FLUX),
    "diffusers-sd3": _model("SD3Transformer2DModel", lambda: _latents() | _pooled_prompt(), _SD3),
    "diffusers-sana": _model(
        "SanaTransformer2DModel",
        lambda: _latents() | _prompt(),
        _SANA,
    ),
    "diffusers-aura_flow": _model("AuraFlowTransformer2DModel", lambda: _latents() | _prompt(), _AURA_FLOW),
}
