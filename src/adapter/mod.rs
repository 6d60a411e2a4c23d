//! Throttles streams, sinks, I/O and outgoing requests with any [`RateLimiter`](crate::RateLimiter).
//!
//! | Adapter | Feature | One permit is |
//! |---|---|---|
//! | `ThrottledStream`, `ThrottledSink` | `futures` | an item |
//! | [`ThrottledIo`] | `std` for `Read` and `Write`, `tokio` for their async forms | a byte |
//! | `ThrottleLayer` | `tower` | a request, or its cost |
//! | `ThrottleMiddleware` | `reqwest` | a request, or its cost |

#[cfg(feature = "tower")]
mod client;
#[cfg(feature = "client")]
mod feedback;
mod io;
#[cfg(feature = "futures")]
mod permit;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "futures")]
mod sink;
#[cfg(feature = "futures")]
mod stream;
#[cfg(feature = "tower")]
mod tower;

#[cfg(feature = "client")]
pub use feedback::ServerFeedback;
pub use io::ThrottledIo;
#[cfg(feature = "futures")]
pub use {sink::ThrottledSink, stream::ThrottledStream};

#[cfg(feature = "reqwest")]
pub use self::reqwest::ThrottleMiddleware;
#[cfg(feature = "tower")]
pub use self::tower::{Throttle, ThrottleFuture, ThrottleLayer};
