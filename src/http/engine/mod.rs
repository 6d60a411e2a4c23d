//! Checked rules, and the decisions that they make.

pub mod admission;
mod block;
pub mod charge;
pub mod decision;
pub mod deferred;
#[cfg(feature = "actix")]
pub mod inputs;
pub mod inspection;
pub mod rejection;
mod reservation;
pub mod rule;
pub mod rule_set;
pub mod rules;
pub mod snapshot;
pub mod telemetry;
