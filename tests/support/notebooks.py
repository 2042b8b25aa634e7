import json

# What each notebook must show, by its number.
FINDINGS = {
    "1": ["token 109", "Expected there to be 1 prompt placeholders"],
    "2": ["2467 tokens against an encoder budget of 2448", "2322"],
    "3": ["Likely cause: attention-config"],
    "4": ["hangs forever"],
    "5": ["hang at 0.8.4", "schedules the request, as calculated"],
    "6": ["--max-num-batched-tokens 2467", "item-over-batch", "starving 1 request"],
    "7": ["hardly reads the images there", "Cause: penalty"],
    "8": ["192 image tokens instead of 576", "Hyundai i30"],
    "9": ["Serve with --quantization fp8.", "the weights take 22.4 GiB"],
    "10": ["9216 tokens against an encoder budget of 4032", "silently ignores num_frames"],
}


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(notebook):
    return json.dumps(outputs_of(notebook), ensure_ascii=False)
