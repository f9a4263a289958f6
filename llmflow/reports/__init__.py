"""The reports: their figures, then those figures as PDF, XLSX, CSV and JSON.

The gateway's own process imports `service` alone, which loads neither pandas nor a renderer.
"""
