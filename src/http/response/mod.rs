//! What a rule set writes to a response, and reads of it.

pub mod cost;
pub mod fields;
pub mod refusal;
