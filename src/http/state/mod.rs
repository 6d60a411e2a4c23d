//! What a rule keeps between requests and across reloads.

pub mod client_key;
pub mod concurrency;
pub mod rates;
#[cfg(feature = "redis")]
pub mod remote;
pub mod rule;
pub mod timer;
