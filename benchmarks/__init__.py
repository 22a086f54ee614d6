"""Recurra beside its peers. `make bench` runs these; `docs/performance.md` reports them."""
