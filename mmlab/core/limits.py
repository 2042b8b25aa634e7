"""Limits on input, set well above real use, so that a mistake is refused quickly."""

FILE_BYTES = 256 * 2**20
LITERAL_CHARS = 2 * 2**20  # Python's parser takes far more memory than JSON's
YAML_CHARS = 2**19
NESTING = 64
IMAGE_SIDE = 1_000_000
IMAGES_A_REQUEST = 1_000
VIDEO_SIDE = 16_384
VIDEO_FRAMES = 1_000_000
AUDIO_SECONDS = 36_000
CLIP_BYTES = 4 * 2**30  # of a video or sound file, which vLLM reads whole into memory
PROCESSED_PIXELS = 2**28  # of the frames that a real processor gets, each as 12 bytes or more
DECODED_PIXELS = 2**35  # of a video that a real release decodes: 20 minutes of 720p
TRACED_TOKENS = 300_000  # clips beyond this are counted, but not spelled out as ids
MAP_POINTS = 2_000
SWEEP_ROWS = 4_096  # of one prompt
SWEEP_RUNS = 100_000
FETCH_BYTES = 32 * 2**20
FETCH_SECONDS = 20
LOG_CHARS = 8 * 2**20  # of a longer log, the two ends are read
PARTS_A_PASTE = 2_000  # commands, statements, code blocks and the like
CASES_A_PASTE = 8  # pairs of a request and a command
NOTES_A_PASTE = 12  # on what could not be read
PROSE_CHARS = 2**18
SCRIPT_STEPS = 300_000  # expressions and statements followed in one Python script
EXPANDED_CHARS = 64 * 2**20  # of the text that a script's variables and loops build
ANSWER_TOKENS = 4_096  # of an answer that is looked into, whose logits are all held at once
