"""A minimal .xlsx writer, so that tests need no spreadsheet library."""

import zipfile
from pathlib import Path


def write_workbook(path, *sheets, merged_range=None):
    """Write each sheet, a list of rows, to a minimal .xlsx file."""
    schema = "http://schemas.openxmlformats.org"
    relation = f"{schema}/officeDocument/2006/relationships"

    def format_cell(address, value):
        if isinstance(value, str):
            return f'<c r="{address}" t="inlineStr"><is><t>{value}</t></is></c>'
        return "" if value is None else f'<c r="{address}"><v>{value}</v></c>'

    def format_links(*links):
        items = "".join(
            f'<Relationship Id="r{index}" Type="{relation}/{kind}" Target="{target}"/>'
            for index, (kind, target) in enumerate(links)
        )
        return f'<Relationships xmlns="{schema}/package/2006/relationships">{items}</Relationships>'

    indices, namespace = range(len(sheets)), f'xmlns="{schema}/spreadsheetml/2006/main"'
    listing = "".join(
        f'<sheet name="S{index}" sheetId="{index + 1}" r:id="r{index}"/>' for index in indices
    )
    merges = f'<mergeCells><mergeCell ref="{merged_range}"/></mergeCells>' if merged_range else ""
    with zipfile.ZipFile(path, "w") as archive:
        write = archive.writestr
        write("_rels/.rels", format_links(("officeDocument", "xl/workbook.xml")))
        write(
            "xl/workbook.xml",
            f'<workbook {namespace} xmlns:r="{relation}"><sheets>{listing}</sheets></workbook>',
        )
        links = (("worksheet", f"worksheets/sheet{index}.xml") for index in indices)
        write("xl/_rels/workbook.xml.rels", format_links(*links))
        for index, rows in enumerate(sheets):
            data = "".join(
                f'<row r="{line}">'
                + "".join(
                    format_cell(f"{chr(65 + column)}{line}", cell)
                    for column, cell in enumerate(row)
                )
                + "</row>"
                for line, row in enumerate(rows, start=1)
            )
            write(
                f"xl/worksheets/sheet{index}.xml",
                f"<worksheet {namespace}><sheetData>{data}</sheetData>{merges}</worksheet>",
            )
    return Path(path)
