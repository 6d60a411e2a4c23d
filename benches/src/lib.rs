//! What the comparison, the instruction counts and criterion share. `docs/benchmarks.md` has the method.

pub mod harness;
pub mod peers;
