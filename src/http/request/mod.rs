//! What a rule can read of a request.

pub mod client_ip;
pub mod head;
