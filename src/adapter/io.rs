//! Bytes as permits.
//!
//! A write takes its permits first, and settles at the bytes accepted. A read cannot know how many
//! bytes will come, and must not hold permits while the peer is silent. So it reads first, and
//! holds the bytes back until they are paid for.

mod blocking;
#[cfg(feature = "tokio")]
mod nonblocking;
mod transfer;

#[cfg(doc)]
use std::io::{Read, Write};
use std::marker::PhantomData;
use std::sync::Arc;

use transfer::Transfer;

use crate::SyncRateLimiter;

/// How often a transfer tries a limit that is closed for ever, since a reset can reopen it.
const REOPENING_POLL_INTERVAL: u64 = crate::rate::SECOND;

/// A reader or writer that is charged a permit for each byte that it moves.
///
/// It implements [`Read`] and [`Write`], and with the `tokio` feature `AsyncRead` and `AsyncWrite`.
/// Errors, EOF, flush and shutdown are passed on, and the limit causes none. At the limit it moves about
/// 10 ms of the rate at a time, and transfers that share the limit get equal bytes.
///
/// ```
/// use atomic_limiter::{Limiter, TokenBucket, adapter::ThrottledIo};
///
/// let limiter = Limiter::new(TokenBucket::new("10 MiB/s".parse()?));
/// let mut source = ThrottledIo::new(&[7u8; 4_096][..], &limiter);
/// assert_eq!(std::io::copy(&mut source, &mut std::io::sink())?, 4_096);
/// assert!(source.get_ref().is_empty());
/// *source.get_mut() = b"more";
/// assert_eq!(source.into_inner(), b"more");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ThrottledIo<'a, T, L> {
    io: T,
    limiter: Arc<L>,
    reads: Transfer,
    writes: Transfer,
    #[cfg(feature = "tokio")]
    async_state: nonblocking::AsyncState<'a>,
    lifetime: PhantomData<&'a ()>,
}

impl<T, L: SyncRateLimiter> ThrottledIo<'_, T, L> {
    /// Throttles `io`. Reads and writes share the limit.
    pub fn new(io: T, limiter: L) -> Self {
        Self {
            io,
            limiter: Arc::new(limiter),
            reads: Transfer::default(),
            writes: Transfer::default(),
            #[cfg(feature = "tokio")]
            async_state: Default::default(),
            lifetime: PhantomData,
        }
    }

    /// The inner reader or writer.
    pub fn get_ref(&self) -> &T {
        &self.io
    }

    /// The inner reader or writer. What moves through this reference is not charged.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.io
    }

    /// The inner reader or writer. Bytes that a pending async read is holding back are lost.
    pub fn into_inner(self) -> T {
        self.io
    }
}
