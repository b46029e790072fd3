"""Models at the sizes that a data-centre GPU serves. The first three need diffusers."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from bench.zoo import Example, TextModel, padded_tokens, seeded


class Keywords(nn.Module):
    """A model that takes its tensors by name, and gives its main output first or under `key`."""

    def __init__(self, model: nn.Module, *names: str, key: int | str = 0) -> None:
        super().__init__()
        self.model, self.names, self.key = model, names, key

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[self.key]


class VolumeUNet(nn.Module):
    """Segments medical scans: 3-D convolutions, instance norm, and transposed convolutions on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320)) -> None:
        super().__init__()
        levels = list(pairwise(widths))
        self.stem = self.stage(1, widths[0])
        self.encoder = nn.ModuleList(self.stage(fine, coarse, stride=2) for fine, coarse in levels)
        self.upsample = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in levels[::-1])
        self.decoder = nn.ModuleList(self.stage(2 * fine, fine) for fine, _ in levels[::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    @staticmethod
    def stage(inputs: int, width: int, stride: int = 1) -> nn.Module:
        layers = nn.Sequential()
        for convolution in nn.Conv3d(inputs, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1):
            layers.extend([convolution, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU()])
        return layers

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skipped = self.stem(x), []
        for stage in self.encoder:
            skipped.append(x)
            x = stage(x)
        for upsample, stage in zip(self.upsample, self.decoder, strict=True):
            x = stage(torch.cat([upsample(x), skipped.pop()], 1))
        return self.head(x)


class Dlrm(nn.Module):
    """Bags of embeddings and dense features, their dot products in pairs, and a perceptron on those."""

    def __init__(self, tables: int = 26, rows: int = 100_000, width: int = 128) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width) for _ in range(tables))
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom = self.perceptron(13, 512, 256, width)
        self.top = self.perceptron(width + self.pairs.shape[1], 1024, 1024, 512, 256)

    @staticmethod
    def perceptron(*widths: int) -> nn.Module:
        return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(dense)
        features = torch.stack([dense] + [bag(ids[i]) for i, bag in enumerate(self.bags)], 1)
        interactions = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, interactions], 1))


def sd15_unet(batch: int) -> Example:
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    inputs = torch.randn(batch, 4, 64, 64), torch.rand(batch), torch.randn(batch, 77, 768)
    return Keywords(unet, "sample", "timestep", "encoder_hidden_states"), inputs


def sd_vae_decoder(batch: int) -> Example:
    from diffusers.models.autoencoders.vae import Decoder

    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))
    return decoder, (torch.randn(batch, 4, 64, 64),)


def flux_blocks(batch: int) -> Example:
    """Six of the 57 blocks of Flux, at full width, for 1024 x 1024 pixels."""
    from diffusers import FluxTransformer2DModel

    inputs = {
        "hidden_states": torch.randn(batch, 4096, 64),
        "encoder_hidden_states": torch.randn(batch, 512, 4096),
        "pooled_projections": torch.randn(batch, 768),
        "timestep": torch.rand(batch),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, 64, 64))),
        "txt_ids": torch.zeros(512, 3, dtype=torch.long),
    }
    return Keywords(FluxTransformer2DModel(num_layers=2, num_single_layers=4), *inputs), (*inputs.values(),)


def whisper_encoder(batch: int) -> Example:
    """Has the sizes of large-v3."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=1280, encoder_layers=32, encoder_attention_heads=20, encoder_ffn_dim=5120, num_mel_bins=128
    )
    return Keywords(WhisperEncoder(config), "input_features"), (torch.randn(batch, 128, 3000),)


def modernbert(batch: int) -> Example:
    from transformers import ModernBertConfig, ModernBertModel

    return TextModel(ModernBertModel(ModernBertConfig())), padded_tokens(batch, 1024, 50000)


def llama_1b_prefill(batch: int) -> Example:
    """Has the sizes of Llama 3.2 1B, and gives the logits of a prompt's last token."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = TextModel(LlamaForCausalLM(config), use_cache=False, logits_to_keep=1)
    return model, (torch.randint(config.vocab_size, (batch, 2048)),)


def sam_encoder(batch: int) -> Example:
    from transformers import SamVisionConfig, SamVisionModel

    model = SamVisionModel(SamVisionConfig(initializer_range=0.02))
    return Keywords(model, "pixel_values"), (torch.randn(batch, 3, 1024, 1024),)


def deeplab(batch: int) -> Example:
    import torchvision

    model = torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)
    return Keywords(model, "x", key="out"), (torch.randn(batch, 3, 520, 520),)


def unet3d(batch: int) -> Example:
    return VolumeUNet(), (torch.randn(batch, 1, 128, 128, 128),)


def dlrm(batch: int) -> Example:
    return Dlrm(), (torch.randn(batch, 13), torch.randint(100_000, (26, batch, 20)))


# Each model, and the batch size at which the suite runs it.
BATCHES: dict[Callable[[int], Example], int] = {
    sd15_unet: 2,
    sd_vae_decoder: 1,
    flux_blocks: 1,
    whisper_encoder: 1,
    modernbert: 16,
    llama_1b_prefill: 1,
    sam_encoder: 1,
    deeplab: 4,
    unet3d: 1,
    dlrm: 2048,
}
MODELS = {make.__name__: make for make in BATCHES}
CASES = [f"{make.__name__}:{batch}" for make, batch in BATCHES.items()]


def load(name: str, batch: int, device: str) -> Example:
    """As zoo.load. The weights are drawn on the device, because the host takes a minute over them."""
    with torch.device(device):
        return seeded(MODELS[name], batch)
