"""The zoo's architectures from transformers."""

import torch

from tests.offload.zoo_architecture import Architecture, images, tokens


def _model(kind, inputs, config, **traits):
    def model(transformers):
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))

    return Architecture("transformers", model, inputs, **traits)


_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_VOCABULARY = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _LAYERS | _VOCABULARY
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
_ENCODER_DECODER = {
    "d_model": 32,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 48),
}
_RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}
_STAGES = {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}
_MAMBA2 = {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 4}
_ZAMBA2 = {
    "num_key_value_heads": 2,
    "layers_block_type": ["mamba", "hybrid"],
    "n_mamba_heads": 4,
    "mamba_ngroups": 2,
    "mamba_d_state": 8,
    "chunk_size": 4,
    "use_mamba_kernels": False,
    "use_cache": False,
}
_QWEN3_NEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_only_layers": [0, 1],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_CHAMELEON = {
    "vocabulary_map": {"<image>": 2},
    "vq_config": {
        "base_channels": 32,
        "channel_multiplier": [1],
        "num_res_blocks": 1,
        "embed_dim": 8,
        "latent_channels": 8,
        "num_embeddings": 8,
    },
}
_WAV2VEC2 = {
    "conv_dim": (16, 16),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,  # it draws from NumPy
    "layerdrop": 0.0,
}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}
_SAM = {"image_size": 32, "patch_size": 8, "output_channels": 16, "mlp_dim": 48, "window_size": 2}
_DETR = {"num_queries": 5, "backbone_config": {"model_type": "resnet", "out_indices": [2], **_RESNET}}


def _pixels():
    return images(32)


def _translation():
    return {"input_ids": tokens(), "decoder_input_ids": tokens()}


def _speech():
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": tokens()}


TRANSFORMERS = {
    "transformers-llama": _model("llama", tokens, _DECODER),
    "transformers-llama4": _model(
        "llama4_text", tokens, _DECODER | {"moe_layers": [], "intermediate_size_mlp": 48}
    ),
    "transformers-qwen3": _model("qwen3", tokens, _DECODER),
    "transformers-qwen3_next": _model("qwen3_next", tokens, _DECODER | _QWEN3_NEXT),
    "transformers-gemma2": _model("gemma2", tokens, _DECODER),
    "transformers-gemma3": _model("gemma3_text", tokens, _DECODER),
    "transformers-olmo": _model("olmo", tokens, _DECODER),
    "transformers-olmo2": _model("olmo2", tokens, _DECODER),
    "transformers-cohere": _model("cohere", tokens, _DECODER | {"use_qk_norm": True}),
    "transformers-nemotron": _model("nemotron", tokens, _DECODER),
    "transformers-chameleon": _model("chameleon", tokens, _DECODER | _CHAMELEON),
    "transformers-mamba2": _model(
        "mamba2", tokens, _VOCABULARY | {"hidden_size": 32, "num_hidden_layers": 2} | _MAMBA2
    ),
    "transformers-zamba2": _model("zamba2", tokens, _TEXT | _ZAMBA2),
    "transformers-gpt2": _model("gpt2", tokens, _TEXT),
    "transformers-bert": _model("bert", tokens, _TEXT),
    "transformers-deberta": _model("deberta", tokens, _TEXT),
    "transformers-t5": _model(
        "t5",
        _translation,
        _VOCABULARY | {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2},
    ),
    "transformers-whisper": _model("whisper", _speech, _VOCABULARY | _ENCODER_DECODER | _WHISPER),
    "transformers-wav2vec2": _model(
        "wav2vec2",
        lambda: torch.randn(2, 100),
        _LAYERS | _WAV2VEC2,
        left={"_WeightNorm": "it is the parametrization of a weight"},
    ),
    "transformers-resnet": _model("resnet", _pixels, _RESNET, channels_last=True),
    "transformers-bit": _model("bit", _pixels, _RESNET | {"hidden_sizes": [32, 64], "num_groups": 4}),
    "transformers-convnextv2": _model("convnextv2", _pixels, _STAGES),
    "transformers-detr": _model("detr", _pixels, _ENCODER_DECODER | _DETR),
    "transformers-sam": _model(
        "sam_vision_model", _pixels, _LAYERS | _SAM | {"global_attn_indexes": [1], "initializer_range": 0.02}
    ),
}
