"""Serializers that write one table in each supported format and dialect."""

import bz2
import csv
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet


def encode_delimited(header, rows, separator=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def make_records(header, rows):
    return [dict(zip(header, row, strict=True)) for row in rows]


def encode_json_lines(header, rows):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in make_records(header, rows))


def encode_workbook(sheets, merged_range=None, origin=(1, 1)):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row_number, row in enumerate(rows, origin[0]):
            for column_number, value in enumerate(row, origin[1]):
                sheet.cell(row_number, column_number, value)
        if merged_range:
            sheet.merge_cells(merged_range)
    workbook.save(data := io.BytesIO())
    return data.getvalue()


def encode_parquet(header, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(make_records(header, rows)), data := io.BytesIO())
    return data.getvalue()


def encode_json(value, **dump_options):
    return json.dumps(value, ensure_ascii=False, **dump_options)


TABLE_SERIALIZERS = {
    "plain.csv": encode_delimited,
    "semicolons.csv": lambda header, rows: encode_delimited(header, rows, ";"),
    "pipes.txt": lambda header, rows: encode_delimited(header, rows, "|"),
    "tabs.tsv": lambda header, rows: encode_delimited(header, rows, "\t"),
    "tabs.csv": lambda header, rows: encode_delimited(header, rows, "\t"),
    "declared.csv": lambda header, rows: "sep=^\n" + encode_delimited(header, rows, "^"),
    "quoted.csv": lambda header, rows: encode_delimited(header, rows, quoting=csv.QUOTE_ALL),
    "crlf.csv": lambda header, rows: encode_delimited(header, rows, lineterminator="\r\n"),
    "cr.csv": lambda header, rows: encode_delimited(header, rows, lineterminator="\r"),
    "no-last-line-end.csv": lambda header, rows: encode_delimited(header, rows).rstrip(),
    "bom.csv": lambda header, rows: encode_delimited(header, rows).encode("utf-8-sig"),
    "gbk.csv": lambda header, rows: encode_delimited(header, rows).encode("gbk"),
    "utf16.txt": lambda header, rows: encode_delimited(header, rows, "\t", lineterminator="\r\n").encode("utf-16"),
    "blank-rows.csv": lambda header, rows: "\n\n" + encode_delimited(header, rows).replace("\n", "\n\n,\n"),
    "title.csv": lambda header, rows: "每周导出\n\n第3版,\n" + encode_delimited(header, rows),
    "title-like-a-header.csv": lambda header, rows: f"{header[0]}\n" + encode_delimited(header, rows),
    "margins.csv": lambda header, rows: encode_delimited(["", *header, ""], [["", *row, ""] for row in rows]),
    "joined.csv": lambda header, rows: encode_delimited(header, rows[:2]) + encode_delimited(header, rows[2:]),
    "compressed.csv.gz": lambda header, rows: gzip.compress(encode_delimited(header, rows).encode()),
    "compressed.bz2": lambda header, rows: bz2.compress(encode_json_lines(header, rows).encode()),
    "lines.jsonl": encode_json_lines,
    "lines.json": encode_json_lines,
    "lines.log": lambda header, rows: ("\n" + encode_json_lines(header, rows).replace("\n", " \r\n\r\n")).encode(
        "utf-16"
    ),
    "array.json": lambda header, rows: encode_json(make_records(header, rows), indent=2),
    "array.txt": lambda header, rows: json.dumps(make_records(header, rows)),
    "object.json": lambda header, rows: encode_json(dict(enumerate(make_records(header, rows))), indent=1),
    "wrapped.json": lambda header, rows: encode_json({"version": 1, "result": {"items": make_records(header, rows)}}),
    "book.xlsx": lambda header, rows: encode_workbook({"Sheet": [header, *rows]}),
    "notes-first.xlsx": lambda header, rows: encode_workbook(
        {"说明": [["请勿修改"]], "数据": [["导出"], [], header, *rows]}, origin=(3, 2)
    ),
    "columns.parquet": encode_parquet,
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
