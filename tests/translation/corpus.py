"""Functions and modules of transformers, diffusers, timm and PyG, with arguments for each at two sizes.

They were drawn in three batches, each before the translator had seen it. The distinct functions and modules
of each library were shuffled, and taken in that order, but for those that:

- hold a large matrix product, a learned convolution or attention;
- take no tensor, or draw random numbers, so that there is nothing to compare;
- edit a graph's structure or otherwise give results whose sizes depend on the data;
- are no layer at all, but matchers, optimizers, or helpers of generation, loading and communication.

`NAMED` were chosen: the rotary embeddings of five well-known models, and the loss of language models.
"""

import importlib
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

SIZES = (
    {"B": 2, "T": 6, "S": 3, "H": 8, "W": 12, "A": 5, "D": 16, "N": 11},
    {"B": 3, "T": 10, "S": 7, "H": 12, "W": 20, "A": 2, "D": 24, "N": 23},
)


class Drawn:
    """A tensor. Its shape is a list of expressions of `SIZES`."""

    def __init__(self, shape, draw):
        self._shape, self._draw = shape, draw

    def at(self, sizes):
        return self._draw([eval(size, {}, sizes) for size in self._shape.split()])


def real(shape):
    return Drawn(shape, lambda dims: torch.randn(dims).requires_grad_())


def unit(shape):
    return Drawn(shape, lambda dims: (torch.rand(dims) * 0.9 + 0.05).requires_grad_())


def ids(shape, limit, lowest=0):
    return Drawn(shape, lambda dims: torch.randint(lowest, limit, dims))


def mask(shape, dtype=torch.bool):
    return Drawn(shape, lambda dims: (torch.rand(dims) < 0.7).to(dtype))


def labels(shape, limit):
    return Drawn(shape, lambda dims: torch.randint(limit, dims).masked_fill(torch.rand(dims) < 0.2, -100))


def phases(shape):
    return Drawn(shape, lambda dims: torch.polar(torch.ones(dims), torch.randn(dims)).requires_grad_())


class Entry(NamedTuple):
    path: str  # `module:name`
    arguments: tuple[Any, ...]
    settings: tuple[Any, ...] | None  # of a module

    def load(self):
        """Raises ImportError or AttributeError if the installed version lacks it."""
        module, _, name = self.path.partition(":")
        found = importlib.import_module(module)
        outer, _, inner = name.partition("<locals>")
        for part in outer.strip(".").split("."):
            found = getattr(found, part)
        if inner:
            code = next(of for of in found.__code__.co_consts if getattr(of, "co_name", "") == inner[1:])
            return type(found)(code, found.__globals__)
        if self.settings is None:
            return found
        made = found(*self.settings).float()
        for parameter in made.parameters():
            nn.init.normal_(parameter, 0.5, 0.5)
        return made

    def at(self, sizes):
        return tree_map_only(Drawn, lambda drawn: drawn.at(sizes), self.arguments)


def _full(path):
    """`t.llama` is short for a model of transformers, `d.` for diffusers' models, and `g.` for PyG."""
    kind, _, rest = path.partition(".")
    if kind == "t":
        model, _, name = rest.partition(":")
        return f"transformers.models.{model}.modeling_{model}:{name}"
    return {"d": "diffusers.models", "g": "torch_geometric"}.get(kind, kind) + f".{rest}"


def function(path, *arguments):
    return Entry(_full(path), arguments, None)


def module(path, settings, *arguments):
    return Entry(_full(path), arguments, tuple(settings))


config, device = SimpleNamespace, torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
tokens, heads, image, video = real("B T 16"), real("B A T D"), real("B 8 H W"), real("B 8 T H W")
angles, nodes, graphs = real("B T D"), real("N 8"), ids("N", 4)
rotary = heads, real("B 4 T D"), angles, angles
partial_rotary = heads, real("B 4 T D"), real("B T D//2"), real("B T D//2")

NAMED = [
    function("d.embeddings:apply_rotary_emb", heads, (real("T D"), real("T D"))),  # Flux
    function(
        "d.transformers.transformer_wan:WanAttnProcessor.__call__.<locals>.apply_rotary_emb",
        *(real("B T A D"), real("1 T 1 D"), real("1 T 1 D")),
    ),
    function("t.glm4:apply_rotary_pos_emb", *partial_rotary),
    function("t.llama4:apply_rotary_emb", real("B T A D"), real("B T 4 D"), phases("B T D//2")),
    function("t.qwen3_next:apply_rotary_pos_emb", *partial_rotary),
    function("transformers.loss.loss_utils:ForCausalLMLoss", real("B T 50"), labels("B T", 50), 50),
]

TRANSFORMERS = [
    function("t.switch_transformers:router_z_loss_func", real("B T D")),
    function("t.edgetam_video:rotate_pairwise", heads),
    function("transformers.loss.loss_jev:ranked_probability_score", unit("B T"), unit("B T"), ids("B", 6)),
    function("t.nanochat:rotate_half", heads),
    function(
        "transformers.loss.loss_jev:JevForDecisionLoss", real("N"), ids("B", 2), ids("B", 4, 2), mask("B")
    ),
    module("t.neomme:NeoMMEDenseHead", [], real("B T D"), mask("B T", torch.int64), 8),
    function("t.hunyuan_vl:apply_rotary_pos_emb", *rotary),
    function("t.granite4_vision:spatial_offset_downsample", real("B 36 D"), 6, 1),
    function("t.granite4_vision:interpolate_downsample", real("B 36 D"), 6, 4),
    function("t.maskformer:sigmoid_focal_loss", real("B N"), mask("B N", torch.float32), 3),
    function("t.tapas:huber_loss", real("B T"), real("B T")),
    function("t.inkling2:rotate_pairwise", heads),
    function("t.afmoe:rotate_half", heads),
    module(
        "t.zaya:ZayaQKNorm", [config(head_dim=16, num_key_value_heads=4)], real("B T A 16"), real("B T 4 16")
    ),
    module("t.mistral_large4:MistralLarge4TextSoftmaxScaling", [4], real("B 4 T D"), ids("B T", 99), True),
    function("t.sam3:window_partition", real("B H W D"), 5),
    function("t.nemotron_h_omni:compute_retention_mask", real("4*T D"), 4, 0.5),
    function("t.beam:apply_rotary_pos_emb", *rotary),
    module("t.esmfold2:EsmFold2LayerNorm", [16], tokens),
    function("t.ibert:create_position_ids_from_input_ids", ids("B T", 4), 1),
    function("t.diffusion_gemma:apply_rotary_pos_emb", heads, angles, angles),
    function("t.dbrx:load_balancing_loss_func", (real("N 8"), real("N 8")), 8),
    module("t.moonshine_streaming:MoonshineStreamingAsinhCompression", [], real("B T D")),
    module("t.aimv2:Aimv2RMSNorm", [16], tokens),
    function("transformers.loss.loss_jev:masked_log_softmax", real("B N"), mask("B N")),
    module(
        "t.llava_onevision1_5:LlavaOnevision15VisionClassEmbeddings",
        [config(hidden_size=16, num_heads=2)],
        *(real("9 16"), real("9 8"), real("9 8"), [4, 5]),
    ),
    module(
        "t.kimi_k25:Kimi_K25VisionPositionEmbeddings",
        [config(hidden_size=16, pos_emb_time=4, pos_emb_height=4, pos_emb_width=4)],
        *(real("8 16"), ids("1 3", 3, 2)),
    ),
    module("t.videoprism:VideoPrismLayerNorm", [16], tokens),
    function("transformers.models.esm.modeling_esmfold:flatten_final_dims", heads, 2),
    function("t.superpoint:simple_nms", real("B H W"), 1),
    function("t.ernie4_5:apply_rotary_pos_emb", *rotary),
    function("transformers.loss.loss_d_fine:weighting_function", 8, unit("1"), 4),
    function("transformers.loss.loss_for_object_detection:dice_loss", real("B H W"), unit("B H*W"), 3),
    function("t.sam2:do_pool", real("B H W D"), 2),
    module("t.eomt:EomtLayerNorm2d", [8], image),
    function("t.hiera:unroll", real("B 64 D"), (32, 32), (4, 4), [(2, 2), (2, 2)]),
    function("t.glm4v:apply_rotary_pos_emb", *partial_rotary),
    module("transformers.activations:XIELUActivation", [], real("B T D")),
    function("t.codegen:rotate_every_two", heads),
    function("t.molmo3:get_block_sequence_ids_for_mask", ids("B T", 3), device),
    module("t.convnext:ConvNextLayerNorm", [16], tokens),
    function("t.falcon:build_alibi_tensor", mask("B T", torch.int64), 6, torch.float32),
    function(
        "t.mask2former:multi_scale_deformable_attention",
        *(real("B 26 A D"), [(4, 5), (2, 3)], unit("B T A 2 4 2"), unit("B T A 2 4")),
    ),
    function("t.gpt_bigcode:masked_softmax", real("B A T S"), mask("B 1 T S"), real("")),
]

DIFFUSERS = [
    module("d.transformers.transformer_hidream_image:HiDreamImageEmbedND", [10000, [4, 6]], real("B T 2")),
    module(
        "d.transformers.transformer_cosmos:CosmosLearnablePositionalEmbed",
        [16, (16, 32, 32), (1, 2, 2)],
        video,
    ),
    module(
        "d.transformers.transformer_kandinsky:Kandinsky5RoPE3D",
        [(4, 6, 6), (16, 16, 16)],
        *((2, 3, 4, 5), [ids("3", 16), ids("4", 16), ids("5", 16)]),
    ),
    function(
        "d.transformers.transformer_kandinsky6:apply_scale_shift", angles, angles, real("B D"), real("B D")
    ),
    function("d.transformers.transformer_qwenimage:get_timestep_embedding", real("B"), 16, True),
    function("d.transformers.transformer_sana_wm:compute_fov_from_fx_xi", unit("N"), unit("N"), 4, device),
    function("d.controlnets.controlnet_z_image:select_per_token", real("B D"), real("B D"), ids("B 7", 2), 7),
    function("d.embeddings:get_timestep_embedding", real("B"), 17),
    function("d.transformers.transformer_helios:center_down_sample_3d", video, (2, 2, 2)),
    function("d.downsampling:downsample_2d", image, (1, 3, 3, 1)),
    module("d.autoencoders.autoencoder_vidtok:VidTokLayerNorm", [8], video),
    module("d.autoencoders.autoencoder_kl_kvae_audio:KVAEAudioSnake1d", [8], real("B 8 T")),
    module("d.transformers.transformer_cosmos:CosmosRotaryPosEmbed", [24, (16, 32, 32)], video),
    module(
        "d.transformers.transformer_hunyuan_video_framepack:HunyuanVideoFramepackRotaryPosEmbed",
        [2, 1, (4, 6, 6)],
        *(ids("T", 9), 8, 6, device),
    ),
    function("d.transformers.transformer_helios:pad_for_3d_conv", video, (4, 8, 8)),
    function("d.transformers.transformer_rfd4_proteina:get_rfd4_time_embedding", unit("B"), 16, 20),
    module("d.normalization:RMSNorm", [16, 1e-6], tokens),
    function(
        "d.transformers.transformer_kandinsky:local_merge", real("B 8 12 D"), (2, 2, 4, 12), (1, 2, 6), 1
    ),
    module("d.latent_upscaler.latent_upscaler_ltx:PixelShuffleND", [3], real("B 16 S H W")),
    module("d.autoencoders.autoencoder_kl_minimax_h3_audio:MiniMaxH3AudioSnakeBeta", [8], real("B 8 T")),
    function("d.transformers.transformer_sana_wm:flip_and_shift", heads),
    function("d.autoencoders.autoencoder_mmaudio:normalize", image),
    module("d.latent_upscaler.latent_upscaler_kandinsky6_sr:Kandinsky6SRLatentUpscalerRMSNorm", [8], video),
    module(
        "d.transformers.transformer_kandinsky_s2v:KandinskyS2VRoPE3D",
        [(4, 6, 6), (16, 16, 16)],
        *((3, 4, 5), [ids("3", 16), ids("4", 16), ids("5", 16)]),
    ),
    module("d.transformers.transformer_krea2:Krea2RMSNorm", [16], tokens),
    module("d.transformers.transformer_stable_audio3:StableAudio3RMSNorm", [16], tokens),
    module("d.transformers.transformer_sana_video:WanRotaryPosEmbed", [24, (1, 2, 2), 32], video),
]

TIMM = [
    function("timm.models.maxxvit:window_partition", real("B H W D"), [4, 4]),
    function("timm.layers.evo_norm:instance_rms", image),
    module("timm.layers.evo_norm:EvoNorm2dS2a", [8, 2], image),
    module("timm.loss.zlpr_loss:ZlprLoss", [], real("B N"), mask("B N", torch.float32)),
    function("timm.models.davit:window_partition", real("B H W D"), (4, 4)),
    module("timm.layers.norm:GroupNorm", [8, 2], image),
    module("timm.loss.cross_entropy:SoftTargetCrossEntropy", [], real("B N"), unit("B N")),
    function("timm.layers.activations:hard_sigmoid", image),
    function("timm.layers.activations_me:hard_swish_bwd", image, image),
    module("timm.models.levit:Downsample", [2, 7], real("B 49 D")),
    module("timm.models.metaformer:Scale", [8], image),
    function("timm.layers.evo_norm:manual_var", image, (2, 3)),
    module("timm.layers.pool2d_same:MaxPool2dSame", [3, 2], image),
    function("timm.models.gemma4_vit:apply_rotary_pos_emb", real("B T A D"), angles, angles),
    function("timm.models.mvitv2:reshape_pre_pool", real("B A 13 D"), [3, 4]),
    function("timm.layers.evo_norm:group_std", image, 2),
    function("timm.layers.activations_me:mish_fwd", image),
    module("timm.layers.evo_norm:EvoNorm2dS0", [8, 2], image),
    function("timm.layers.activations:mish", image),
    function("timm.layers.padding:pad_same", image, [3, 3], [2, 2]),
    function("timm.layers.pos_embed_sincos:rot", heads),
    module("timm.layers.norm:LayerNormExp2d", [8], image),
    function("timm.models.maxxvit:grid_partition_nchw", image, [4, 4]),
    module("timm.models.metaformer:SquaredReLU", [], image),
    function("timm.layers.pool2d_same:max_pool2d_same", image, [3, 3], [2, 2]),
    module("timm.loss.binary_cross_entropy:BinaryCrossEntropy", [], real("B N"), ids("B", 11)),
    function("timm.layers.fast_norm:rms_norm2d", image, [8], real("8")),
    function("timm.models.naflexvit:global_pool_naflex", real("B T+1 D"), mask("B T"), "avgmax"),
    module("timm.layers.evo_norm:EvoNorm2dS1a", [8, 2], image),
    function("timm.layers.fast_norm:fast_rms_norm", tokens, [16], real("16")),
    function("timm.layers.format:nhwc_to", real("B H W D"), "NCL"),
    module(
        "timm.loss.distribution_balanced_loss:DistributionBalancedLoss",
        [[5, 9, 2, 7, 3], 20],
        *(real("B 5"), mask("B 5", torch.float32)),
    ),
    function("timm.layers.pos_embed_sincos:rope_rotate_half", heads),
    module("timm.layers.activations:GELUTanh", [], image),
    function("timm.layers.fast_norm:rms_norm", tokens, [16], real("16")),
]

PYG = [
    function("g.nn.models.gpse:cosim_col_sep", nodes, nodes, ids("N", 1)),
    function("g.utils.loop:compute_loop_attr", ids("2 N", 5), nodes, 5, False, "mean"),
    function(
        "g.utils._segment:segment_logsumexp", real("9 D"), Drawn("", lambda _: torch.tensor([0, 4, 9])), 0
    ),
    module("g.nn.models.tgn:IdentityMessage", [8, 8, 8], nodes, nodes, real("N D"), real("N T")),
    module("g.nn.encoding:PositionalEncoding", [16], real("N")),
    module("g.nn.norm.graph_size_norm:GraphSizeNorm", [], nodes, graphs, 4),
    function("g.utils._scatter:scatter_argmax", real("N"), graphs, 0, 4),
    module("g.nn.models.schnet:ShiftedSoftplus", [], nodes),
    module("g.nn.norm.pair_norm:PairNorm", [], nodes, graphs, 4),
    module("g.nn.norm.instance_norm:InstanceNorm", [8, 1e-5, 0.1, True], nodes, graphs, 4),
    function("g.nn.functional.gini:gini", real("3 D")),
    module("g.nn.models.schnet:GaussianSmearing", [], unit("N")),
    function("g.nn.pool.glob:global_mean_pool", nodes, graphs, 4),
    function("g.utils.functions:cumsum", ids("N D", 9)),
    module("g.nn.norm.batch_norm:BatchNorm", [8], nodes),
    function("g.nn.pool.glob:global_add_pool", nodes, graphs, 4),
    function("g.utils._scatter:scatter", nodes, graphs, 0, 4, "max"),
    function("g.utils._one_hot:one_hot", graphs, 4),
    module("g.nn.norm.mean_subtraction_norm:MeanSubtractionNorm", [], nodes, graphs, 4),
    function("g.utils._degree:degree", graphs, 4),
    function("g.utils.mask:index_to_mask", ids("S", 9), 9),
    function("g.utils._select:narrow", nodes, 0, 2, 5),
    module("g.nn.models.visnet:VecLayerNorm", [8, True], real("N 3 8")),
    module("g.nn.norm.graph_norm:GraphNorm", [8], nodes, graphs, 4),
    function("g.nn.aggr.base:expand_left", graphs, 1, 3),
    module("g.nn.models.lightgcn:BPRLoss", [0.1], real("N"), real("N"), real("T D")),
    function("g.utils._softmax:softmax", nodes, graphs, None, 4),
]

SECOND = [
    function("transformers.loss.loss_grounding_dino:sigmoid_focal_loss", angles, unit("B T D"), 3),
    module("t.falcon_h1:FalconH1RMSNormGated", [16, 1e-6, 2], tokens, tokens),
    module("t.deberta:DebertaLayerNorm", [16], tokens),
    function("t.perceiver:space_to_depth", image, 1, 2),
    function("t.deberta:compute_attention_span", heads, real("B A S D"), 64),
    function("t.deberta:build_relative_position", heads, real("B A S D")),
    function("t.phi4_multimodal:unfold_tensor", real("1 4*T D"), 4),
    function("t.bamba:segment_sum", real("B A T")),
    module("t.vitdet:VitDetLayerNorm", [8], image),
    module("t.gradium_phonon_tts:GradiumPhononTTSTimestepNorm", [16], tokens),
    function("t.bloom:bloom_gelu_forward", angles),
    function("t.funnel:upsample", angles, 2, 9),
    function("t.bamba:pad_tensor_by_size", heads, 3),
    module("transformers.activations:ClippedGELUActivation", [-1, 1], angles),
    module("t.hy_v4:HYV4UnweightedRMSNorm", [], angles),
    function("t.esm:average_product_correct", unit("B A T T")),
    module(
        "t.parakeet:ParakeetEncoderRelPositionalEncoding",
        [config(max_position_embeddings=64, hidden_size=16)],
        tokens,
    ),
    module("t.inkling2:Inkling2UnweightedRMSNorm", [], angles),
    function("t.mistral_large4:apply_rotary_pos_emb_interleave", *rotary),
    module("t.ergo:ErgoRMSNorm", [16, 1e-6], tokens),
    function("t.kolibri1_1:nvfp4_fake_quantize", Drawn("B T 2*D", torch.randn)),
    function("t.eomt:sample_point", image, unit("B N 2")),
    function("t.gemma3:get_block_sequence_ids_for_mask", ids("B T", 2)),
    function("t.clvp:apply_rotary_pos_emb", heads, heads, heads, real("20 D"), real("20 D"), ids("B T", 20)),
    function("transformers.loss.loss_utils:ForMaskedLMLoss", real("B T 50"), labels("B T", 50), 50),
    function("t.llama4:reshape_for_broadcast", phases("T D"), real("B T A D")),
    module(
        "t.videoprism:VideoPrismTemporalEmbeddings",
        [config(num_frames=4, hidden_size=16, hidden_dropout_prob=0.0)],
        *(real("8 T 16"), (2, 4, 3, 8, 8)),
    ),
    function(
        "d.transformers.transformer_sana_wm:ucm_unproject_grid", 4, 5, *[unit("B")] * 5, torch.float32, device
    ),
    function("d.autoencoders.autoencoder_kl_wan:patchify", video, 2),
    function(
        "d.condition_embedders.condition_embedder_audioldm2:add_special_tokens",
        *(angles, mask("B T", torch.int64), real("D"), real("D")),
    ),
    module("d.transformers.transformer_wan_animate:FusedLeakyReLU", [0.2, 1.4, 8], image),
    function(
        "d.transformers.transformer_qwenimage:apply_rotary_emb_qwen", real("B T A D"), phases("T D//2"), False
    ),
    module("d.autoencoders.autoencoder_kl_cosmos:CosmosCausalGroupNorm", [8], video),
    module("d.unets.unet_stable_cascade:SDCascadeLayerNorm", [8], image),
    module("d.autoencoders.autoencoder_kl_minimax_h3_audio:MiniMaxH3AudioSnake1d", [8], real("B 8 T")),
    module("d.normalization:MochiRMSNorm", [16, 1e-6], tokens),
    module("d.autoencoders.autoencoder_kl_minimax_h3_audio:MiniMaxH3AudioUpSample1d", [2, 12], real("B 8 T")),
    module("d.transformers.transformer_flux2:Flux2PosEmbed", [10000, [4, 6]], ids("T 2", 30)),
    module("d.autoencoders.autoencoder_kl_minimax_h3:MiniMaxH3VideoGroupNorm", [2, 8], video),
    module("d.autoencoders.autoencoder_kl_mochi:MochiChunkedGroupNorm3D", [8, 2], video),
    module("d.transformers.transformer_joyimage:JoyImageModulate", [16, 3], real("B 16")),
    module("timm.models.selecsls:SelectSeq", ["cat"], [image, real("B A H W")]),
    module("timm.loss.asymmetric_loss:AsymmetricLossMultiLabel", [], real("B N"), mask("B N", torch.float32)),
    module("timm.layers.activations:GELU", [], image),
    module("timm.layers.evo_norm:EvoNorm2dS0a", [8, 2], image),
    module("timm.layers.evo_norm:EvoNorm2dB0", [8], image),
    module("timm.layers.filter_response_norm:FilterResponseNormTlu2d", [8], image),
    function("timm.layers.format:nchw_to", image, "NLC"),
    function("timm.layers.activations_me:hard_sigmoid_bwd", image, image),
    function("timm.layers.activations_me:hard_mish_bwd", image, image),
    module("timm.models.mlp_mixer:Affine", [16], tokens),
    module("timm.layers.activations:PReLU", [8], image),
    function("timm.models.nest:deblockify", real("B 4 9 D"), 3),
    function("timm.models.vision_transformer_sam:window_partition", real("B H W D"), 5),
    function("timm.models.naflexvit:batch_patchify", image, (3, 3)),
    function("timm.layers.evo_norm:group_rms", image, 2),
    function("timm.layers.pos_embed_sincos:get_mixed_freqs", real("2 S A D"), real("T"), real("T")),
    function("timm.models.coat:insert_cls", angles, real("1 1 D")),
    module("timm.layers.adaptive_avgmax_pool:FastAdaptiveAvgMaxPool", [], image),
    function("timm.models.naflexvit:create_attention_mask", mask("B T"), 1),
    module("timm.layers.pos_embed_sincos:RotaryEmbeddingCat", [8], image),
    function("g.utils._scatter:broadcast", graphs, nodes, 0),
    module("g.nn.models.gnnff:GaussianFilter", [], unit("N")),
    module("g.nn.aggr.quantile:QuantileAggregation", [0.5], nodes, graphs, None, 4),
    function("g.utils._scatter:group_argsort", real("N"), graphs, 0, 4),
]

counts = Drawn("B T+1", lambda dims: torch.arange(dims[1]).repeat(dims[0], 1))
THIRD = [
    function("t.deberta:scaled_size_sqrt", heads, 3),
    function("t.dots3_note:apply_rotary_pos_emb", *partial_rotary),
    function("t.hiera:undo_windowing", real("B 4 2 3 D"), [4, 6], [2, 3]),
    module(
        "t.patchtsmixer:PatchTSMixerPatchify",
        [config(context_length=17, patch_length=4, patch_stride=3)],
        real("B 17 A"),
    ),
    function("t.deepseek_v4:rotate_half", heads),
    function("t.pe_audio:stack_freqs", angles, angles),
    module("t.bros:BrosPositionalEmbedding1D", [config(dim_bbox_sinusoid_emb_1d=8)], real("B T S")),
    function("t.bailing_hybrid:l2norm", heads),
    module(
        "t.hiera:HieraPooler",
        [config(embed_dim=8, embed_dim_multiplier=2.0, depths=[1, 1], layer_norm_eps=1e-6)],
        tokens,
    ),
    function("t.glm5_next:select_compression_indices", real("B T S"), counts, 4, 2),
    function("t.axk1:apply_rotary_pos_emb_interleave", *rotary),
    module("t.cpmant:CpmAntLayerNorm", [config(eps=1e-6, hidden_size=16)], tokens),
    module("t.idefics:IdeficsRMSNorm", [16], tokens),
    function("t.deberta:uneven_size_corrected", real("B A T T"), real("B A S D"), heads, ids("1 1 S T", 6)),
    function("t.lightglue:sigmoid_log_double_softmax", real("B T N"), real("B T 1"), real("B N 1")),
    function("t.superglue:log_optimal_transport", real("B T N"), real(""), 3),
    module(
        "t.tvp:TvpLoss", [["iou", "distance", "duration"]], unit("B 2"), [unit("B 1"), unit("B"), unit("B")]
    ),
    function("t.eomt:dice_loss", real("B H W"), unit("B H*W"), 3),
    function("t.sam3_video:mask_iou", mask("B H W"), mask("S H W")),
    module(
        "t.tvp:TvpFramePadPrompter",
        [config(visual_prompter_apply="add", num_frames=2, max_img_size=8, visual_prompt_size=2)],
        real("B 2 3 8 8"),
    ),
    module("transformers.activations:NewGELUActivation", [], angles),
    module("t.qwen2_5_omni:Qwen2_5OmniUpSample1d", [], real("B 8 T")),
    function("t.deepseek_v4:apply_rotary_pos_emb", heads, real("B T D//2"), real("B T D//2")),
    module("t.autoformer:AutoformerNOPScaler", [config()], angles),
    function("t.deepseek_v4:select_compression_indices", real("B T S"), counts, 2, 2),
    function("t.sam3:box_cxcywh_to_xyxy", real("B N 4")),
    function("t.dinov3_vit:apply_rotary_pos_emb", *[real("B A T+S D")] * 2, *[real("T D")] * 2),
    function("t.inkling2:get_relative_distance", angles, None, False),
    function("t.depth_pro:reconstruct_feature_maps", real("8 17 D"), 2, 1, (9, 9)),
    module("d.activations:FP32SiLU", [], image),
    function("d.transformers.transformer_kandinsky:fractal_unflatten", real("2 24 D"), (2, 2, 3, 4)),
    module("d.unets.unet_stable_cascade:GlobalResponseNorm", [16], real("B H W 16")),
    module("d.transformers.t5_film_transformer:T5LayerNorm", [16], tokens),
    module("d.autoencoders.ltx2_diffusion_decoder:LTX2VideoVaeRotaryPosEmbed3D", [16], real("B S H W A 16")),
    module("d.transformers.transformer_glm_image:GlmImageRotaryPosEmbed", [16, 2], image),
    function(
        "d.transformers.transformer_kandinsky:local_patching", real("B 2 4 6 D"), (2, 2, 4, 6), (1, 2, 3), 1
    ),
    module("d.autoencoders.autoencoder_same:DynamicTanh", [16], tokens),
    module("d.transformers.transformer_longcat_audio_dit:AudioDiTGRN", [16], tokens),
    function(
        "d.transformers.transformer_wan_animate_2:rope_apply",
        *(real("2 9 A 12"), ids("2 3", 3, 2), phases("T 6")),
    ),
    function(
        "d.transformers.transformer_ltx2:apply_split_rotary_emb", real("B T A*D"), (real("B A T D//2"),) * 2
    ),
    module(
        "d.transformers.transformer_hunyuan_video15:HunyuanVideo15RotaryPosEmbed", [2, 1, [4, 6, 6]], video
    ),
    function("d.transformers.transformer_ltx:apply_rotary_emb", angles, (angles, angles)),
    module("d.autoencoders.autoencoder_longcat_audio_dit:Snake1d", [8], real("B 8 T")),
    function("d.transformers.transformer_sana_wm:compute_fx_from_fov_xi", unit("N"), unit("N"), 4, device),
    module("d.autoencoders.vocoder_ltx2:SnakeBeta", [8], real("B 8 T")),
    module("d.autoencoders.autoencoder_kl_qwenimage21:QwenImage21DupUp3D", [8, 4, 2, 2], video, True),
    function("timm.layers.fast_norm:fast_simple_norm", tokens, [16], real("16")),
    module("timm.layers.norm:LayerNorm2dFp32", [8], image),
    function("timm.models.hiera:undo_windowing", real("B 4 2 3 D"), [4, 6], [2, 3]),
    function("timm.layers.fast_norm:fast_layer_norm", tokens, [16], real("16"), real("16")),
    function("timm.layers.activations:quick_gelu", image),
    function("timm.models.hieradet_sam2:window_unpartition", real("4*B 2 3 D"), [2, 3], [4, 6]),
    module("timm.layers.pos_embed_sincos:FourierEmbed", [8, 4], image),
    function("timm.models.maxxvit:window_reverse_nchw", real("4*B D 2 3"), [2, 3], [4, 6]),
    function("timm.models.hiera:get_resized_mask", [16, 16], mask("B 1 H W")),
    module("timm.models.hiera:Unroll", [(32, 32), (4, 4), [(2, 2), (2, 2)]], real("B 64 D")),
    module("timm.layers.norm:LayerNormFp32", [16], tokens),
    function("timm.models.maxxvit:window_reverse", real("4*B 2 3 D"), [2, 3], [4, 6]),
    function("timm.layers.attention:resolve_self_attn_mask", 6, real("B A T T"), mask("B 1 T T")),
    function("timm.layers.pool1d:global_pool_nlc", angles, "avgmax"),
    module("timm.layers.evo_norm:EvoNorm2dB2", [8], image),
    module("timm.layers.adaptive_avgmax_pool:FastAdaptiveAvgPool", [], image),
    module("timm.layers.norm:LayerNorm2d", [8], image),
    module("timm.layers.adaptive_avgmax_pool:FastAdaptiveCatAvgMaxPool", [], image),
    function("timm.models.maxxvit:grid_reverse", real("4*B 2 3 D"), [2, 3], [4, 6]),
    function("timm.models.nest:blockify", real("B H W D"), 4),
    module("timm.loss.asymmetric_loss:AsymmetricLossSingleLabel", [], real("B N"), ids("B", 11)),
]

CORPUS = [*NAMED, *TRANSFORMERS, *DIFFUSERS, *TIMM, *PYG, *SECOND, *THIRD]
