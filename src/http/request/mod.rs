//! What a rule can read of a request.

pub mod attributes;
pub mod client_ip;
pub mod condition;
pub mod field;
pub mod head;
pub mod key;
