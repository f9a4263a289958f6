"""The report as a document: `document` puts together the pages, which `layout` and `charts` draw."""
