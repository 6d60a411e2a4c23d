//! Throttles streams, sinks, I/O and outgoing requests with any [`RateLimiter`](crate::RateLimiter).
//!
//! | Adapter | Feature | One permit is |
//! |---|---|---|
//! | `ThrottledStream`, `ThrottledSink` | `futures` | an item |
//! | [`ThrottledIo`] | `std` for `Read` and `Write`, `tokio` for their async forms | a byte |
//! | `ThrottleLayer` | `tower` | a request, or its cost |

mod io;
#[cfg(any(feature = "futures", feature = "tower"))]
mod permit;
#[cfg(feature = "futures")]
mod sink;
#[cfg(feature = "futures")]
mod stream;
#[cfg(feature = "tower")]
mod tower;

pub use io::ThrottledIo;
#[cfg(feature = "futures")]
pub use {sink::ThrottledSink, stream::ThrottledStream};

#[cfg(feature = "tower")]
pub use self::tower::{Throttle, ThrottleLayer};
