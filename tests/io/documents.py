"""Makes small PDF and Word files."""

import io

import docx

SYMBOL = "<< /Type /Font /Subtype /Type1 /BaseFont /Symbol >>"


def pdf(*pages, catalog="", page_entries="", trailer=""):
    """Each page is a list of lines, or its operators as one text. A list of cells is a row."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for lines in pages:
        content = "\n".join(
            f"BT /F 10 Tf {50 + 150 * x} {750 - 14 * y} Td ({cell}) Tj ET"
            for y, line in enumerate([] if isinstance(lines, str) else lines)
            for x, cell in enumerate([line] if isinstance(line, str) else line)
        )
        content = lines if isinstance(lines, str) else content
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] {page_entries} "
            f"/Resources << /Font << /F 3 0 R /S {SYMBOL} >> >> "
            f"/Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    text, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}"
    return f"{text}{index}{end}\n%%EOF".encode("cp1252")


def text_at(x, y, text, size=10, before=""):
    return f"q {before} BT /F {size} Tf {x} {y} Td ({text}) Tj ET Q\n"


def picture(pixels, x=0, y=0, width=612, height=792):
    """The operators for a grey picture of two by two, in hex. By default it fills the page."""
    return (
        f"q {width} 0 0 {height} {x} {y} cm BI /W 2 /H 2 /BPC 8 /CS /G /F /AHx ID {pixels}> EI Q\n"
    )


def word(*blocks, header=None):
    """Each block is a paragraph, a table's rows, or XML for the body."""
    document = docx.Document()
    if header:
        document.sections[0].header.paragraphs[0].text = header
    for block in blocks:
        if isinstance(block, list):
            table = document.add_table(0, len(block[0]))
            for texts in block:
                for cell, text in zip(table.add_row().cells, texts, strict=True):
                    cell.text = text
        elif block.startswith("<w:"):
            xml = f"<w:body {docx.oxml.ns.nsdecls('w')}>{block}</w:body>"
            document.element.body.sectPr.addprevious(docx.oxml.parse_xml(xml)[0])
        else:
            document.add_paragraph(block)
    document.save(data := io.BytesIO())
    return data.getvalue()
