"""The models that speed and coverage are measured on. Their weights are seeded, so nothing is downloaded."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

Inputs = tuple[torch.Tensor, ...]
Example = tuple[nn.Module, Inputs]


class TextModel(nn.Module):
    """A transformers model that takes positional tensors and gives its main output."""

    def __init__(self, model: nn.Module, **settings: object) -> None:
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(input_ids=tokens, attention_mask=mask, **self.settings)[0]


class CoreOps(nn.Module):
    """Work that memory bounds: unary maths, where, unsqueeze, cat and pooling."""

    def forward(self, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        squashed = torch.where(x > 0, x.abs().log1p(), x.clamp(max=0).expm1())
        joined = torch.cat([squashed * gate.unsqueeze(-1).unsqueeze(-1), x.erf()], dim=1)
        return F.adaptive_avg_pool2d(F.max_pool2d(joined, 3, 2, ceil_mode=True), (13, 13))


def padded_tokens(batch: int, length: int, vocabulary: int) -> Inputs:
    """Tokens, and a mask that hides the last quarter of the last sequence."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length * 3 // 4 :] = 0
    return torch.randint(vocabulary, mask.shape), mask


# The model libraries take seconds to import, so each is imported when it is needed.


def from_torchvision(name: str, batch: int, **options: object) -> Example:
    import torchvision

    return torchvision.models.get_model(name, **options), (torch.randn(batch, 3, 224, 224),)


def from_timm(name: str, batch: int) -> Example:
    import timm

    return timm.create_model(name), (torch.randn(batch, 3, 224, 224),)


def bert_base(batch: int) -> Example:
    from transformers import BertConfig, BertModel

    config = BertConfig()
    model = TextModel(BertModel(config, add_pooling_layer=False))
    return model, padded_tokens(batch, 128, config.vocab_size)


def gpt2(batch: int) -> Example:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config()
    model = TextModel(GPT2LMHeadModel(config), use_cache=False)
    return model, (torch.randint(config.vocab_size, (batch, 256)),)


def llama_135m(batch: int) -> Example:
    """Has the sizes of SmolLM2-135M."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = TextModel(LlamaForCausalLM(config), use_cache=False)
    return model, (torch.randint(config.vocab_size, (batch, 128)),)


def core_ops(batch: int) -> Example:
    return CoreOps(), (torch.randn(batch, 64, 112, 112), torch.rand(batch, 64))


MODELS: dict[str, Callable[[int], Example]] = {
    "resnet50": partial(from_torchvision, "resnet50"),
    "mobilenet_v3": partial(from_torchvision, "mobilenet_v3_large"),
    "googlenet": partial(from_torchvision, "googlenet", aux_logits=False, init_weights=False),
    "convnext_tiny": partial(from_timm, "convnext_tiny"),
    "vit_b16": partial(from_timm, "vit_base_patch16_224"),
    "bert_base": bert_base,
    "gpt2": gpt2,
    "llama_135m": llama_135m,
    "core_ops": core_ops,
}


def imitate_training(model: nn.Module, inputs: Inputs) -> None:
    """Replaces the zero biases, unit scales and blank statistics that would hide a wrong fold."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.uniform_(*((-0.1, 0.1) if name.endswith("bias") else (0.2, 0.6)))
    batch_norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in batch_norms:
        norm.momentum = 1.0
        norm.train()
    if batch_norms:
        model(*(torch.randn(8, *x.shape[1:]) for x in inputs))
    model.eval()


def in_precision(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def seeded(make: Callable[[int], Example], batch: int) -> Example:
    torch.manual_seed(0)
    model, inputs = make(batch)
    imitate_training(model.eval().requires_grad_(False), inputs)
    return model, inputs


def load(name: str, batch: int = 1, device: str = "cpu") -> Example:
    """A float32 model in eval mode, and its example inputs."""
    model, inputs = seeded(MODELS[name], batch)
    return model.to(device), tuple(x.to(device) for x in inputs)
