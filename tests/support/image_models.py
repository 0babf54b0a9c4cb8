"""The models of image_survey.py: the smallest of each torchvision family, and timm's of unlike architectures."""

import copy
from unittest import mock

import timm
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.models.video import MViT

# Each is a name, or a name and the side of its input where that is not SIDE. timm's fixed sizes are in their configs.
SIDE = 96
TORCHVISION = """
    alexnet:224 convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3:139 maxvit_t:224
    mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5
    squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32:224 wide_resnet50_2
"""
TIMM = """
    botnet26t_256 cait_xxs24_224 convit_tiny convnextv2_atto crossvit_tiny_240 davit_tiny dpn68 eca_nfnet_l0
    edgenext_xx_small efficientvit_b0 efficientvit_m0 eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny
    ghostnetv2_100 halonet26t hiera_tiny_224 lambda_resnet26t levit_128s mixer_s32_224 mixnet_s mobilenetv4_conv_small
    mobilevit_xxs mvitv2_tiny nest_tiny pit_ti_224 poolformer_s12 pvt_v2_b0 repvgg_a0 resnest14d resnetblur18
    resnetv2_50d_evos sequencer2d_s skresnet18 tf_efficientnet_lite0 tresnet_m volo_d1_224 xcit_nano_12_p16_224
"""
VIDEO = "mc3_18:64 mvit_v2_s:64 s3d:224 swin3d_t:64"
SEGMENTERS = "deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large"
DETECTORS = """
    fasterrcnn_mobilenet_v3_large_320_fpn fcos_resnet50_fpn keypointrcnn_resnet50_fpn maskrcnn_resnet50_fpn
    retinanet_resnet50_fpn:160 ssd300_vgg16:300 ssdlite320_mobilenet_v3_large:320
"""
GROUPS = {
    "torchvision classifiers": TORCHVISION,
    "timm classifiers": TIMM,
    "Video classifiers": VIDEO,
    "Segmenters": SEGMENTERS,
    "Optical flow": "raft_small:128",
    "Detectors": DETECTORS,
}
# The head reads only the class token, whose query is not pooled and has no relative position.
WITHOUT_EFFECT = {"mvit_v2_s": ("blocks.15.attn", "blocks.15.attn.pool_q.pool")}
_ENTRIES = [(group, *entry.partition(":")) for group, entries in GROUPS.items() for entry in entries.split()]
GROUP_OF = {name: group for group, name, _, _ in _ENTRIES}
_SIDES = {name: int(side or SIDE) for _, name, _, side in _ENTRIES}


class Heads(nn.Module):
    """A detector without its resizing, anchors and choice of boxes. Heads for regions get a corner of a feature map."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.regions = detector.backbone, getattr(detector, "roi_heads", None)
        self.head = detector.rpn.head if self.regions else detector.head

    def forward(self, images):
        features = list(self.backbone(images).values())
        results = [self.head(features)]
        for kind in ("box", "mask", "keypoint"):
            if pool := getattr(self.regions, f"{kind}_roi_pool", None):
                region = nn.functional.adaptive_avg_pool2d(features[0], pool.output_size)
                head, predictor = (getattr(self.regions, f"{kind}_{part}") for part in ("head", "predictor"))
                results.append(predictor(head(region)))
        return results


def build(name):
    """The model with its own initial weights, and the shape of each of its inputs."""
    group, side = GROUP_OF.get(name, "timm classifiers"), _SIDES.get(name, SIDE)
    if group == "timm classifiers":
        model = timm.create_model(name)
        config = model.pretrained_cfg
        if config.get("fixed_input_size") or config.get("min_input_size"):
            return model, [(1, *config["input_size"])]
        return model, [(2, 3, side, side)]
    settings = {"weights_backbone": None} if group in ("Segmenters", "Detectors") else {}
    if name in ("googlenet", "inception_v3"):
        settings = {"init_weights": False}
    if group == "Detectors" and not name.startswith("ssd"):
        settings |= {"min_size": side, "max_size": side}
    if "rcnn" in name:  # a few boxes, however low their scores
        settings |= {"rpn_score_thresh": 0, "rpn_post_nms_top_n_test": 8, "box_score_thresh": 0}
        settings |= {"box_detections_per_img": 4}
    elif group == "Detectors":
        settings |= {"score_thresh": 0, "detections_per_img": 8}
    if name == "ssd300_vgg16":  # it would multiply its input by 255, and every score would be 1
        settings |= {"image_std": [1, 1, 1]}
    frames = 16 if side == 224 else 8
    clip = {"spatial_size": (side, side), "temporal_size": frames}  # MViT's builders take no size
    with mock.patch("torchvision.models.video.mvit.MViT", lambda **given: MViT(**given | clip)):
        model = torchvision.models.get_model(name, **settings)
    if group == "Video classifiers":
        return model, [(1, 3, frames, side, side)]
    batch = 1 if side > 128 or group == "Detectors" else 2
    return model, [(batch, 3, side, side)] * (2 if group == "Optical flow" else 1)


def picture(shape):
    """Noise on coarse patches of colour. Plain noise would look the same in every picture once it is pooled."""
    patches = torch.randn(*shape[:2], *[3] * (len(shape) - 2)) + torch.randn(*shape[:2], *[1] * (len(shape) - 2))
    return 0.6 * (nn.functional.interpolate(patches, shape[2:]) + torch.randn(shape))


@torch.no_grad()
def randomise(model, inputs):
    """Makes every layer count: many models start with zeros in a head, a layer scale or a block's last norm.

    Batch norms get statistics near those of `inputs`, so that the signal neither dies nor overflows. They take out only
    part of the mean, since a deep random network that takes out all of it is chaotic.
    """
    gain = 1 if any("Norm" in type(module).__name__ for module in model.modules()) else 2**0.5  # which ReLU takes away
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and name == "weight":
                # R-CNNs sample features in the boxes that they predict, so large offsets would amplify rounding.
                scale = 0.1 if path.endswith("bbox_pred") else gain
                parameter.normal_(std=scale * parameter[0].numel() ** -0.5)
            elif path.endswith("proj_w"):  # CaiT adds this bias to each of a row's attention probabilities
                parameter.normal_(std=0.002)
            elif "bias" in name:
                parameter.normal_(std=0.1 if parameter.ndim == 1 else 1.0)  # a table of attention biases
            elif parameter.min() == parameter.max():
                low = 0.4 if parameter.max() >= 1 else 0.1  # with large layer scales, deep ViTs' tokens become equal
                parameter.uniform_(low, 2.5 * low)
            elif parameter.std() < 0.05 and parameter.ndim > 1:  # such as a table of positions
                parameter.mul_(3)

    def calibrate(norm, arguments):
        x = arguments[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(x.mean(1) * torch.empty(len(x)).uniform_(0.3, 0.7))
        norm.running_var.copy_(
            (x - norm.running_mean[:, None]).square().mean() * torch.empty(len(x)).uniform_(0.5, 1.5)
        )

    calibrated = copy.deepcopy(model.eval().requires_grad_(False))  # a call leaves cached tensors in some models
    for module in calibrated.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.register_forward_pre_hook(calibrate)
    calibrated(*inputs)
    model.load_state_dict(calibrated.state_dict())


@torch.enable_grad()
def layer_effects(model, inputs):
    """For each layer that runs, the relative change in the results if each of its weights were off by its own size.

    This is to first order, and takes one backward pass from a random direction.
    """
    model = copy.deepcopy(model).requires_grad_(True)
    results = [y for y in tree_leaves(model(*inputs)) if y.requires_grad]
    sum((y * torch.randn_like(y)).sum() / y.detach().norm() for y in results).backward()
    effects = {}
    for path, module in model.named_modules():
        if changes := [(p.grad * p.detach()).norm() for p in module.parameters(recurse=False) if p.grad is not None]:
            effects[path] = float(torch.stack(changes).norm())
    return effects
