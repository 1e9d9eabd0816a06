"""Programs and plans as text: the printer, the parser and the verifier. `spec/plan.md` defines the format."""
