"""The configuration that most tests and benchmarks start from: two institutions that share 26 to 6."""

ACCOUNTS = """
org "a" {
  share = 0.8125
  team "a-nlp" {
    project "parsing" {}
  }
  team "a-vision" {}
}
org "b" {
  share = 0.1875
  team "b-chem" {}
}
"""


def model(name, *urls, settings="", upstream=""):
    upstreams = "".join(f'upstream "e{n}" {{\nbase_url = "{url}"\n{upstream}\n}}\n' for n, url in enumerate(urls))
    return f"""
model "{name}" {{
  pool = "gpu"
  cost {{
    input_per_mtok  = 0.02
    output_per_mtok = 0.20
    cached_per_mtok = 0.002
  }}
  {settings}
  {upstreams}
}}
"""


def site(*urls, name="m", capacity=64, settings="", upstream="", extra="", accounts=ACCOUNTS):
    """`settings` goes in the model's block, `upstream` in each upstream's, and `extra` at the top level."""
    served = model(name, *urls, settings=settings, upstream=upstream)
    return f'{accounts}\npool "gpu" {{ capacity = {capacity} }}\n{served}\n{extra}\n'
