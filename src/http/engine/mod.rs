//! Checked rules, and the decisions that they make.

pub mod admission;
pub mod compile;
pub mod decision;
pub mod rule_set;
pub mod snapshot;
pub mod telemetry;
