//! Bytes as permits.
//!
//! A write takes its permits first, and settles at the bytes accepted. A read cannot know how many
//! bytes will come, and must not hold permits while the peer is silent. So it reads first, and
//! holds the bytes back until they are paid for.

use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::sync::Arc;

use crate::SyncRateLimiter;
use crate::algorithm::{QuotaStatus, Request};
use crate::limiter::erased::get_limit;
use crate::limiter::limit::{Limit, charge_permits, settle_grant};
use crate::limiter::waiting::{acquire_blocking, try_bypass_queue};
use crate::outcome::{Denied, NEVER};

/// A policy without a burst gets chunks of about this many nanoseconds of its rate.
const PACED_CHUNK_NANOS: u64 = 10_000_000;

/// A reader or writer that is charged a permit for each byte that it moves.
///
/// It implements [`Read`] and [`Write`], and with the `tokio` feature `AsyncRead` and `AsyncWrite`.
/// A buffer larger than the burst is split. Errors, EOF, flush and shutdown are passed on.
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
    #[cfg(feature = "tokio")]
    async_state: async_io::AsyncState<'a>,
    lifetime: PhantomData<&'a ()>,
}

impl<T, L: SyncRateLimiter> ThrottledIo<'_, T, L> {
    /// Throttles `io`. Reads and writes share the limit. [`ThrottledIo`] has an example.
    pub fn new(io: T, limiter: L) -> Self {
        Self {
            io,
            limiter: Arc::new(limiter),
            #[cfg(feature = "tokio")]
            async_state: Default::default(),
            lifetime: PhantomData,
        }
    }

    /// The inner reader or writer. [`ThrottledIo`] has an example.
    pub fn get_ref(&self) -> &T {
        &self.io
    }

    /// The inner reader or writer. What moves through this reference is not charged.
    /// [`ThrottledIo`] has an example.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.io
    }

    /// The inner reader or writer. Bytes that a pending async read is holding back are lost.
    /// [`ThrottledIo`] has an example.
    pub fn into_inner(self) -> T {
        self.io
    }
}

/// How many bytes of a buffer of `length` to move at once.
fn get_chunk_length(limit: &dyn Limit, length: usize) -> usize {
    let QuotaStatus { limit: burst, remaining, .. } = limit.get_quota();
    if length as u64 <= remaining.max(burst / 2) {
        return length;
    }
    if burst > 1 {
        // Half the burst, so that what is earned while the timer is late is not lost.
        return remaining.max(burst / 2) as usize;
    }
    let get_ready_time = |permits| limit.get_ready_time(permits, 1).1.ready_at;
    if get_ready_time(0) != NEVER && limit.get_ready_time(0, 2).1.ready_at == NEVER {
        return 1;
    }
    let duration = get_ready_time(length as u64 + 1).saturating_sub(get_ready_time(1)).max(1);
    (length as u128 * u128::from(PACED_CHUNK_NANOS) / u128::from(duration)).clamp(1, length as u128)
        as usize
}

fn to_io_error(denied: Denied) -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, denied)
}

impl<T: Read, L: SyncRateLimiter> Read for ThrottledIo<'_, T, L> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let limit = get_limit(&self.limiter);
        let chunk_length = get_chunk_length(limit, buffer.len());
        let byte_count = self.io.read(&mut buffer[..chunk_length])?;
        // The bytes cannot be put back, so a refusal becomes debt.
        if acquire_blocking(limit, byte_count as u64, NEVER).is_err() {
            charge_permits(limit, None, byte_count as u64);
        }
        Ok(byte_count)
    }
}

impl<T: Write, L: SyncRateLimiter> Write for ThrottledIo<'_, T, L> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let limit = get_limit(&self.limiter);
        let (grant, chunk_length) = match try_reserve_buffer(limit, buffer.len()) {
            Some(grant) => (grant, buffer.len()),
            None => {
                let chunk_length = get_chunk_length(limit, buffer.len());
                (
                    acquire_blocking(limit, chunk_length as u64, NEVER).map_err(to_io_error)?,
                    chunk_length,
                )
            }
        };
        let result = self.io.write(&buffer[..chunk_length]);
        settle_grant(limit, &grant, *result.as_ref().unwrap_or(&0) as u64);
        result
    }

    fn flush(&mut self) -> io::Result<()> {
        self.io.flush()
    }
}

/// The permits for a whole buffer, if they are there and nobody is waiting.
fn try_reserve_buffer(limit: &dyn Limit, length: usize) -> Option<crate::Grant> {
    try_bypass_queue(limit, Request::divisible(length as u64))
}

#[cfg(feature = "tokio")]
mod async_io {
    use std::collections::VecDeque;
    use std::io;
    use std::pin::Pin;
    use std::task::{Context, Poll, ready};

    use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

    use super::{
        ThrottledIo, get_chunk_length, get_limit, settle_grant, to_io_error, try_reserve_buffer,
    };
    use crate::RateLimiter;
    use crate::adapter::permit::PermitWait;

    #[derive(Default)]
    pub struct AsyncState<'a> {
        read_wait: PermitWait<'a>,
        write_wait: PermitWait<'a>,
        /// Read from the inner reader and not yet returned, of which `paid_count` are paid for.
        held_bytes: VecDeque<u8>,
        paid_count: usize,
    }

    impl<'a, T: AsyncRead + Unpin, L: RateLimiter + 'a> AsyncRead for ThrottledIo<'a, T, L> {
        fn poll_read(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            let ThrottledIo { io, limiter, async_state: state, .. } = self.get_mut();
            let limit = get_limit(limiter);
            if state.held_bytes.is_empty() {
                let start = buffer.filled().len();
                ready!(Pin::new(io).poll_read(context, buffer))?;
                if try_reserve_buffer(limit, buffer.filled().len() - start).is_some() {
                    return Poll::Ready(Ok(()));
                }
                state.held_bytes.extend(&buffer.filled()[start..]);
                buffer.set_filled(start);
            }
            if state.paid_count == 0 {
                let chunk_length = get_chunk_length(limit, state.held_bytes.len());
                let grant =
                    ready!(state.read_wait.poll_permits(limiter, chunk_length as u64, context));
                state.paid_count = grant.map_err(to_io_error)?.get_permits() as usize;
            }
            let (front, _) = state.held_bytes.as_slices();
            let byte_count = state.paid_count.min(buffer.remaining()).min(front.len());
            buffer.put_slice(&front[..byte_count]);
            state.held_bytes.drain(..byte_count);
            state.paid_count -= byte_count;
            Poll::Ready(Ok(()))
        }
    }

    impl<'a, T: AsyncWrite + Unpin, L: RateLimiter + 'a> AsyncWrite for ThrottledIo<'a, T, L> {
        fn poll_write(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            buffer: &[u8],
        ) -> Poll<io::Result<usize>> {
            let ThrottledIo { io, limiter, async_state: state, .. } = self.get_mut();
            let limit = get_limit(limiter);
            let grant = match try_reserve_buffer(limit, buffer.len()) {
                Some(grant) => {
                    // A wait that the queue has granted meanwhile is refunded.
                    state.write_wait = PermitWait::default();
                    grant
                }
                None => {
                    let chunk_length = get_chunk_length(limit, buffer.len());
                    ready!(state.write_wait.poll_permits(limiter, chunk_length as u64, context))
                        .map_err(to_io_error)?
                }
            };
            let result = Pin::new(io)
                .poll_write(context, &buffer[..buffer.len().min(grant.get_permits() as usize)]);
            // A writer that is not ready holds no permits.
            settle_grant(
                limit,
                &grant,
                if let Poll::Ready(Ok(byte_count)) = result { byte_count as u64 } else { 0 },
            );
            result
        }

        fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.get_mut().io).poll_flush(context)
        }

        fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            let this = self.get_mut();
            this.async_state.write_wait = PermitWait::default();
            Pin::new(&mut this.io).poll_shutdown(context)
        }
    }
}
