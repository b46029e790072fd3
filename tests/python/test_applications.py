"""Real pipelines and detectors, in tiny configurations with random weights, and the recipes for them."""

import copy
import re

import diffusers
import pytest
import torch
import transformers
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn

import kilnrt
from harness import Call, assert_close, copies_on, run_python, snippets, torch_device

pytestmark = [pytest.mark.filterwarnings("error::kilnrt.FallbackWarning"), pytest.mark.heavy]


def recipe(index, **names):
    exec(snippets("docs/applications.md")[index], names)
    return names


def autoencoder(**more):
    return diffusers.AutoencoderKL(
        block_out_channels=[4], norm_num_groups=2, mid_block_add_attention=False, **more
    )


def test_stable_diffusion(device):
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        block_out_channels=[8],
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = autoencoder().eval(), None, None, unet.eval(), scheduler, None, None, None, False
    pipe = diffusers.StableDiffusionPipeline(*parts).to(device)
    pipe.set_progress_bar_config(disable=True)
    request = {
        name: torch.randn(1, 5, 8, device=device) for name in ("prompt_embeds", "negative_prompt_embeds")
    }
    request |= {
        "latents": torch.randn(1, 4, 8, 8, device=device),
        "num_inference_steps": 2,
        "output_type": "pt",
    }
    eager = copy.deepcopy(pipe)
    assert_close(recipe(0, pipe=pipe, request=request)["images"], eager(**request).images)
    assert pipe.config["unet"] == ("diffusers", "UNet2DConditionModel")
    (built,) = pipe.unet.compiled_modules

    # As PEFT fuses a LoRA.
    change = torch.randn(8, 1, device=device) @ torch.randn(1, 8, device=device)
    for each in (pipe, eager):
        each.unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight.data += change
    assert_close(pipe(**request).images, eager(**request).images)
    assert pipe.unet.compiled_modules == [built]

    example = copies_on(device, [torch.randn(2, 4, 8, 8), torch.tensor(1), torch.randn(2, 5, 8)])
    pipe.unet = kilnrt.compile(unet, example, kwarg_inputs={"return_dict": False})
    assert_close(pipe(**request).images, eager(**request).images)


@pytest.mark.parametrize("sides", [[4], pytest.param([4, 6, 8], marks=pytest.mark.slow)])
def test_flux(sides, device):
    sizes = {"attention_head_dim": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8, "in_channels": 4}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=1, axes_dims_rope=[2, 2, 4], **sizes
    )
    vae = autoencoder(latent_channels=1, shift_factor=0.1).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, model.eval()).to(device)
    pipe.set_progress_bar_config(disable=True)
    request = {"prompt_embeds": torch.randn(1, 5, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    request = copies_on(device, request) | {"num_inference_steps": 2, "output_type": "pt"}

    def draw(side):
        return pipe(**request, height=side, width=side, generator=torch.Generator().manual_seed(0)).images

    want = [draw(side) for side in sides]
    pipe.transformer = kilnrt.MutableModule(model)
    assert_close([draw(side) for side in sides], want)
    assert len(pipe.transformer.compiled_modules) == min(len(sides), 2)


def tiny_bert():
    config = transformers.BertConfig(
        vocab_size=9,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        initializer_range=1.0,
    )
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "kiln", "is", "hot"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    return transformers.BertForSequenceClassification(config).eval(), tokenizer


def test_text_classification(device):
    model, tokenizer = tiny_bert()
    pipe = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device=device)
    texts = ["hot", "the kiln", "the kiln is hot", "is the kiln"]
    want = pipe(texts)
    pipe.model = kilnrt.MutableModule(pipe.model)
    assert pipe(texts) == [each | {"score": pytest.approx(each["score"], rel=1e-4)} for each in want]
    assert len(pipe.model.compiled_modules) == 2


def test_what_compile_gives_serves_a_pipeline():
    model, tokenizer = tiny_bert()
    pipe = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    (want,) = pipe("the kiln")
    pipe.model = kilnrt.compile(model, kwarg_inputs={**tokenizer("the kiln", return_tensors="pt")})
    assert pipe("the kiln") == [want | {"score": pytest.approx(want["score"], rel=1e-4)}]
    assert (pipe.model.dtype, pipe.model.device, pipe.model.device.type) == (model.dtype, model.device, "cpu")
    assert pipe.model.classifier.out_features == 2


# --- Detection


class Pyramid(nn.Module):
    out_channels = 32  # FCOS has as many groups

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList([nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 32, 2, 2)])

    def forward(self, x):
        fine = self.levels[0](x)
        return {"0": fine, "1": self.levels[1](fine)}


SIZES = {"min_size": 32, "max_size": 64}


def anchors(ratios=(0.5, 1.0)):
    return anchor_utils.AnchorGenerator(((8,), (16,)), (ratios,) * 2)


def two_stage(kind, **more):
    return kind(
        Pyramid(),
        rpn_anchor_generator=anchors(),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=12),
        box_head=faster_rcnn.TwoMLPHead(128, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
        box_detections_per_img=12,
        **SIZES,
        **more,
    )


def mask_parts():
    return {
        "mask_roi_pool": ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=12),
        "mask_head": mask_rcnn.MaskRCNNHeads(32, [4], 1),
        "mask_predictor": mask_rcnn.MaskRCNNPredictor(4, 4, 3),
    }


def ssd():
    backbone = Pyramid()
    backbone.out_channels = [32, 32]
    return detection.ssd.SSD(
        backbone,
        anchor_utils.DefaultBoxGenerator([[2], [2]]),
        (32, 32),
        3,
        score_thresh=0.4,
        topk_candidates=9,
    )


def one_stage(kind, ratios, threshold):
    model = kind(
        Pyramid(), 3, anchor_generator=anchors(ratios), score_thresh=threshold, topk_candidates=9, **SIZES
    )
    for weight in model.head.parameters():  # else all scores are nearly equal
        nn.init.normal_(weight, std=0.08)
    return model


DETECTORS = {
    "faster_rcnn": lambda: two_stage(detection.FasterRCNN),
    "mask_rcnn": lambda: two_stage(detection.MaskRCNN, **mask_parts()),
    "ssd": ssd,
    "retinanet": lambda: one_stage(detection.RetinaNet, (0.5, 1.0), 0.5),
    "fcos": lambda: one_stage(detection.FCOS, (1.0,), 0.4),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in ("faster_rcnn", "fcos"))) for name in DETECTORS],
)
def test_detectors(name, device, tmp_path, monkeypatch):
    model = DETECTORS[name]().eval()
    images = [torch.rand(3, 40, 50), torch.rand(3, 40, 50) ** 3]
    monkeypatch.chdir(tmp_path)
    image = images[0].to(torch_device(device))
    made = recipe(1, model=copy.deepcopy(model).to(image.device), image=image)
    want = [model([each]) for each in images]
    assert all(len(found["boxes"]) > 1 for (found,) in want)
    assert_close([made["fast"](copies_on(device, [each])) for each in images], want)
    assert_close(made["found"], want[0])

    # With these biases everything is background.
    biases = {
        key: torch.full_like(x, -50)
        for key, x in model.state_dict().items()
        if re.search("(cls_score|cls_logits|classification_head.module_list.*).bias", key)
        and "rpn" not in key
    }
    if name not in ("retinanet", "fcos"):
        for bias in biases.values():
            bias[::3] = 0
    model.load_state_dict(biases, strict=False)
    kilnrt.refit(made["fast"], biases)
    assert len(model(images[:1])[0]["boxes"]) == 0
    assert_close(made["fast"]([image]), model(images[:1]))

    if name == "mask_rcnn":
        script = "import sys; sys.modules['torch'] = None; import kilnrt, numpy\n"
        script += "print(len(kilnrt.load('detector.kiln')([numpy.ones((3, 40, 50), 'f')])[0]['masks']))"
        assert int(run_python("-c", script)) == len(
            made["detector"]([torch.ones(3, 40, 50).numpy()])[0]["masks"]
        )


@pytest.mark.slow
def test_images_of_any_size(device):
    model = DETECTORS["mask_rcnn"]().eval()
    sizes = kilnrt.Input(min_shape=(3, 20, 20), opt_shape=(3, 40, 50), max_shape=(3, 90, 90))
    fast = kilnrt.compile(copy.deepcopy(model).to(device), [[sizes]], require_full_compilation=True)
    for image in torch.rand(3, 44, 57), torch.rand(3, 21, 89), torch.rand(3, 70, 30):
        assert_close(fast([image.to(device)]), model([image]))


def test_batched_nms_on_either_side_of_torchvisions_change_of_method(device):
    def boxes(count):
        corners = torch.rand(count, 2) * 40 - 20
        return (
            torch.cat([corners, corners + torch.rand(count, 2) * 30], 1),
            torch.randperm(count).float(),
            torch.randint(3, (count,)),
        )

    model = Call(lambda *given: ops.batched_nms(*given, 0.3))
    shapes = (({0: torch.export.Dim.DYNAMIC},) * 3,)
    fast = kilnrt.compile(
        model, copies_on(device, boxes(9)), dynamic_shapes=shapes, require_full_compilation=True
    )
    for given in (copies_on(device, boxes(count)) for count in (1, 200, 1100)):
        assert_close(fast(*given), model(*given))
