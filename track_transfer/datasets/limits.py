"""The largest inputs that are accepted. Input at a limit is read within 4 GB of memory; beyond it, it is refused."""

MAX_JPEG_PIXELS = 200_000_000  # The largest phone images.
MAX_PIXELS = 100_000_000  # The decoders of other formats hold up to four copies of an image.
MAX_FRAME_PIXELS = 36_000_000  # 8K. A video decoder holds a frame for each reference and each thread.
MAX_IMAGE_BYTES = 2**30
MAX_TEXT_BYTES = 2**29  # COCO's training annotations have 448 MiB, in a million objects.
MAX_JSON_OBJECTS = 2_000_000
MAX_TABLE_BYTES = 2**26
MAX_TABLE_ROWS = 1_000_000
MAX_LABEL_FILE_BYTES = 2**24  # An XML file, a label file, or a list of names.
MAX_YAML_BYTES = 2**20
MAX_CLASSES = 2000  # LVIS has 1203.
