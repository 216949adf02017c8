"""Both tools' keys for images and audio."""

import re

from launcher.importer.translation import FROM_MODEL, Translation

OWN_TEMPLATE = "The model's own processor lays out rows with images or audio, as it will at inference."
_OF_A_TOWER = re.compile(r"vision|visual|audio|projector|connector|merger")
_LLAMA_FACTORYS_MOST_PIXELS, _LLAMA_FACTORYS_FEWEST_PIXELS = 768 * 768, 32 * 32


def axolotl_has_media(found: Translation) -> bool:
    return bool(found.left.get("processor_type") or found.left.get("is_multimodal"))


def carry_axolotls(found: Translation) -> None:
    """It trains whatever its keys reach, towers too. Call it before they are taken."""
    for name in ("processor_type", "is_multimodal", "skip_prepare_dataset"):
        found.take(name)
    found.derive(FROM_MODEL)
    targets = found.left.get("lora_target_modules", "")
    reaches = found.left.get("lora_target_linear") or _OF_A_TOWER.search(str(targets)) or not found.left.get("adapter")
    is_frozen = found.take("freeze_mm_modules", False, bool)
    found.set("model.train_towers", True if reaches and not is_frozen else None)
    if isinstance(targets, list) and not reaches:
        found.notes.append("Axolotl also adapts a tower's layers of the same names. For that, set model.train_towers.")
    found.take("image_resize_algorithm")
    if size := found.take("image_size", kind=(int, list)):
        width, height = size if isinstance(size, list) and len(size) == 2 else (size, size)
        found.lack("image_size", size, "The recipe scales larger images to that area, and neither pads nor stretches")
        found.set(
            "data.max_image_pixels", width * height if isinstance(width, int) and isinstance(height, int) else None
        )
    found.derive(FROM_MODEL)
    found.notes.append("If rows give web addresses, add data.fetch_urls=true.")


def carry_llama_factorys(found: Translation) -> None:
    found.set("data.max_image_pixels", found.take("image_max_pixels", _LLAMA_FACTORYS_MOST_PIXELS, int))
    if (fewest := found.take("image_min_pixels", _LLAMA_FACTORYS_FEWEST_PIXELS, int)) > _LLAMA_FACTORYS_FEWEST_PIXELS:
        found.lack("image_min_pixels", fewest, "Only the processor scales a small image up")
    tower, projector = (
        not found.take(f"freeze_{part}", True, bool) for part in ("vision_tower", "multi_modal_projector")
    )
    is_full = found.recipe["method"] == "full"
    projector &= is_full  # it gives a projector no adapter
    if tower != projector:
        found.lack(
            "freeze_multi_modal_projector", not projector, "The recipe trains a tower and its projector together"
        )
    found.set("model.train_towers", tower or projector or None)
