"""The document: the order of its parts, its contents, and what every page carries."""

import io
from typing import Any

from reportlab.lib.pagesizes import A4
from reportlab.lib.units import mm
from reportlab.platypus import BaseDocTemplate, Flowable, Frame, PageBreak, PageTemplate, Paragraph
from reportlab.platypus.tableofcontents import TableOfContents

from llmflow.reports import summary
from llmflow.reports.figures import Report
from llmflow.reports.pdf import layout
from llmflow.reports.pdf.chapters import chapters
from llmflow.reports.pdf.decision import decision_page
from llmflow.reports.pdf.layout import CHAPTER, MARGIN, POINT, SECTION, WIDTH, text
from llmflow.reports.pdf.partner import partner_page
from llmflow.reports.wording import Wording


def as_pdf(report: Report, say: Wording) -> bytes:
    layout.register_fonts()
    story = [*decision_page(report, say), PageBreak(), *_guide(report, say)]
    for partner in report.partners:
        story += [PageBreak(), *partner_page(partner, report, say)]
    output = io.BytesIO()
    _Document(output, report, say).multiBuild([*story, PageBreak(), *chapters(report, say)])
    return output.getvalue()


def _guide(report: Report, say: Wording) -> list[Flowable]:
    contents = TableOfContents(levelStyles=[layout.style(8.8, rightIndent=24)], dotsMinLevel=0)
    story = [text(say("chapter.contents"), layout.style(15, layout.BOLD, spaceAfter=8)), contents]
    for heading, lines in (("terms", summary.terms(say)), ("notes", summary.notes(report, say))):
        if lines:
            story += [text(say(f"section.{heading}"), SECTION), *(text(line, POINT) for line in lines)]
    return story


class _Document(BaseDocTemplate):
    """It is laid out until the contents settle, and each pass learns the number of pages from the one before."""

    def __init__(self, output: io.BytesIO, report: Report, say: Wording) -> None:
        self._heading, self._report, self._say = summary.title(report, say), report, say
        self._pages = self._chapters = 0
        frame = Frame(MARGIN, MARGIN + 2 * mm, WIDTH, layout.HEIGHT, 0, 0, 0, 0)
        super().__init__(
            output,
            pagesize=A4,
            pageTemplates=[PageTemplate(frames=[frame], onPage=self._decorate)],
            title=self._heading,
            author="llmflow",
            subject=summary.status(report, say),
            creator="llmflow",
            lang=say.language,
            initialFontName=layout.REGULAR,
        )

    def beforeDocument(self) -> None:  # noqa: N802
        self._chapters = 0

    def afterFlowable(self, flowable: Flowable) -> None:  # noqa: N802
        if isinstance(flowable, Paragraph) and flowable.style is CHAPTER:
            self._chapters += 1
            key = f"chapter{self._chapters}"
            self.canv.bookmarkPage(key)
            self.canv.addOutlineEntry(flowable.getPlainText(), key)
            self.notify("TOCEntry", (0, flowable.text, self.page, key))

    def _decorate(self, canvas: Any, _: object) -> None:
        self._pages = max(self._pages, self.page)
        canvas.saveState()
        canvas.setFillColor(layout.ORANGE if self._report.sample else layout.BLUE)
        canvas.rect(0, A4[1] - 7 * mm, A4[0], 7 * mm, stroke=0, fill=1)
        if self._report.sample:
            canvas.setFillColor(layout.INK)
            canvas.setFont(layout.BOLD, 8)
            canvas.drawCentredString(A4[0] / 2, A4[1] - 4.6 * mm, self._say("title.banner"))
        canvas.setFillColor(layout.MUTED)
        canvas.setFont(layout.REGULAR, 7)
        closed = f" · SHA-256 {self._report.closed.sha256[:16]}" if self._report.closed else ""
        canvas.drawString(MARGIN, 11 * mm, self._heading + closed)
        canvas.drawRightString(MARGIN + WIDTH, 11 * mm, self._say("title.page", page=self.page, pages=self._pages))
        canvas.restoreState()
