"""A pretrained model sees the same photos through Stoker as through the pipeline that it was trained with."""

import pytest
import torch
from PIL import Image

import stoker

MODEL = "timm/resnet18.a1_in1k"


def test_resnet18_gives_the_same_top_class_as_through_timms_pipeline(public_data, one_torch_thread):
    timm, hub = pytest.importorskip("timm"), pytest.importorskip("huggingface_hub")
    if not isinstance(weights := hub.try_to_load_from_cache(MODEL, "model.safetensors"), str):
        pytest.skip(f"the model is not downloaded: run `hf download {MODEL} model.safetensors`")
    model = timm.create_model(MODEL.removeprefix("timm/"), checkpoint_path=weights)
    model = model.eval().to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = stoker.read_images(public_data / "photos").map_image(transform)
    assert "Python" not in photos.explain()

    same = []
    with torch.inference_mode(), stoker.Loader(photos, 10) as loader:
        for batch in loader:
            opened = (Image.open(public_data / "photos" / path).convert("RGB") for path in batch["path"])
            theirs = model(torch.stack([transform(photo) for photo in opened])).argmax(1)
            same += [(int(a), int(b)) for a, b in zip(model(batch["image"]).argmax(1), theirs, strict=True)]
    # Nearly every photo is of another class, so a model that ignored its input would fail here.
    assert len({theirs for _, theirs in same}) > 0.8 * len(same) > 100
    assert sum(ours == theirs for ours, theirs in same) >= 0.98 * len(same)
