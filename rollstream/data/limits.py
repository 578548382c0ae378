"""How large data may be. Each row travels in a ticket, and memory holds only where the rows are."""

MAX_ROW_BYTES = 4_000_000
MAX_ROW_DEPTH = 64
MAX_ROWS = 100_000_000
MAX_DATA_BYTES = 200_000_000_000
MAX_FOLDER_ENTRIES = 100_000
MAX_ROWS_ABOVE_HEADER = 50
MAX_WORKBOOK_BYTES = 200_000_000
MAX_SHEET_CELLS = 10_000_000

ROW_TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES // 10**6} MB"
ROW_TOO_DEEP = f"the row is nested more than {MAX_ROW_DEPTH} levels deep"
WORKBOOK_TOO_LARGE = (
    f"a workbook holds at most {MAX_WORKBOOK_BYTES // 10**6} MB unpacked, and a sheet "
    f"{MAX_SHEET_CELLS // 10**6} million cells: save the sheet as CSV"
)
DATA_TOO_LARGE = f"the data is larger than {MAX_DATA_BYTES // 10**9} GB: train on a part of it"
