"""Input size limits, documented in docs/files.md. Lengths are in code points."""

MAX_TEXT_LENGTH = 100_000
MAX_NAME_LENGTH = 256
MAX_ID_LENGTH = 256
MAX_RELATED_NAMES = 1_000
MAX_ATTRIBUTE_COUNT = 50
MAX_ATTRIBUTE_LENGTH = 1_000
MAX_SLOT_VALUES = 1_000  # in a row whose spans have no offsets, since each value is searched for
MAX_LINE_LENGTH = 32_000_000  # a Wikidata dump has one entity per line
MAX_NESTING = 100
MAX_TABLE_COLUMNS = 2_000

# These formats are loaded entirely into memory.
MAX_DOCUMENT_LENGTH = 500_000_000
MAX_YAML_LENGTH = 100_000_000
MAX_WORKBOOK_BYTES = 2_000_000_000
MAX_SHEET_CELLS = 100_000_000

# Dumps decompress to terabytes, so a large compressed stream is limited by its expansion ratio, not its size.
EXPANSION_CHECK_MIN_BYTES = 100_000_000
MAX_EXPANSION_RATIO = 500
