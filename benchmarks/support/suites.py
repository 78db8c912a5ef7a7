"""The models whose mean is published, by the stems of their files."""

SUITES = {
    "ten": (
        "mlperf_ad01_int8",
        "mlperf_kws_int8",
        "mlperf_resnet8_int8",
        "mlperf_vww_int8",
        "mlperf_resnet_large_int8",
        "coral_mobilenet_v2_224_int8",
        "coral_deeplabv3_dm05_uint8",
        "resnet18_qdq",
        "resnet50_qdq",
        "minilm_dynamic_int8",
    ),
    "attention": (
        "distilbert_dynamic_int8",
        "reranker_dynamic_int8",
        "vit_dynamic_int8",
        "whisper_encoder_dynamic_int8",
    ),
    "float": ("vit_float", "whisper_encoder_float", "resnet50_float", "mp_pose_detection"),
}


def find(suite, folders):
    """The suite's files. Any that no folder holds is an error."""
    found = {
        path.stem: path
        for folder in folders
        for suffix in ("onnx", "tflite")
        for path in folder.rglob(f"*.{suffix}")
    }
    if missing := [stem for stem in SUITES[suite] if stem not in found]:
        raise SystemExit(f"no folder holds {', '.join(missing)}")
    return [found[stem] for stem in SUITES[suite]]
