//! Tokio's `AsyncRead` and `AsyncWrite`.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::transfer::Transfer;
use super::{REOPENING_POLL_INTERVAL, ThrottledIo};
use crate::RateLimiter;
use crate::algorithm::Request;
use crate::limiter::erased::{get_limit, get_timed_store};
use crate::limiter::limit::settle_grant;
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::Grant;
use crate::wait::waiter::{PermitWait, wait_in_queue};

#[derive(Default)]
pub struct AsyncState<'a> {
    read_wait: PermitWait<'a>,
    write_wait: PermitWait<'a>,
    /// Read from the inner reader and not yet returned.
    held_bytes: VecDeque<u8>,
}

impl Transfer {
    /// Waits for the next chunk of `length` bytes. Returns its grant, and how many bytes to move.
    fn poll_chunk<'a, L: RateLimiter + 'a>(
        &mut self,
        wait: &mut PermitWait<'a>,
        limiter: &Arc<L>,
        length: usize,
        context: &mut Context<'_>,
    ) -> Poll<(Grant, usize)> {
        let limit = get_limit(limiter);
        if wait.0.is_none() && self.take_yield(limit) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut max_length = length;
        loop {
            let chunk_length = self.get_chunk_length(limit, max_length);
            let try_bypass_queue = || try_bypass_queue(limit, Request::new(chunk_length as u64, 0));
            let result = wait.poll_grant(context, try_bypass_queue, || {
                let limiter = Arc::clone(limiter);
                let slack = get_timed_store(&limiter).get_slack();
                let request = self.create_request(limit, chunk_length, slack);
                Box::pin(async move {
                    let store = get_timed_store(&limiter);
                    let result = wait_in_queue(store, request).await;
                    if result.is_err() && chunk_length == 1 {
                        store.sleep_until(store.read_time() + REOPENING_POLL_INTERVAL).await;
                    }
                    result
                })
            });
            match ready!(result) {
                Ok(grant) => {
                    let usable_length = Self::get_usable_length(limit, &grant);
                    return Poll::Ready((grant, usable_length.min(length)));
                }
                // A new policy cannot grant so many at once.
                Err(_) => max_length = chunk_length.div_ceil(2),
            }
        }
    }
}

impl<'a, T: AsyncRead + Unpin, L: RateLimiter + 'a> AsyncRead for ThrottledIo<'a, T, L> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let ThrottledIo { io, limiter, reads: transfer, async_state: state, .. } = self.get_mut();
        let (limit, start) = (get_limit(limiter), buffer.filled().len());
        if state.held_bytes.is_empty() {
            let chunk_length = transfer.get_chunk_length(limit, buffer.remaining());
            if chunk_length == buffer.remaining() {
                ready!(Pin::new(io).poll_read(context, buffer))?;
            } else {
                let mut chunk = ReadBuf::new(buffer.initialize_unfilled_to(chunk_length));
                ready!(Pin::new(io).poll_read(context, &mut chunk))?;
                let byte_count = chunk.filled().len();
                buffer.advance(byte_count);
            }
            if transfer.try_reserve_all(limit, buffer.filled().len() - start).is_some() {
                return Poll::Ready(Ok(()));
            }
            state.held_bytes.extend(&buffer.filled()[start..]);
            buffer.set_filled(start);
        }
        let max_length @ 1.. = state.held_bytes.len().min(buffer.remaining()) else {
            return Poll::Ready(Ok(()));
        };
        let (grant, length) =
            ready!(transfer.poll_chunk(&mut state.read_wait, limiter, max_length, context));
        buffer.put_slice(&state.held_bytes.make_contiguous()[..length]);
        state.held_bytes.drain(..length);
        transfer.record_bytes(length);
        settle_grant(limit, &grant, length as u64);
        Poll::Ready(Ok(()))
    }
}

impl<'a, T: AsyncWrite + Unpin, L: RateLimiter + 'a> AsyncWrite for ThrottledIo<'a, T, L> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        let ThrottledIo { io, limiter, writes: transfer, async_state: state, .. } = self.get_mut();
        let limit = get_limit(limiter);
        let (grant, length) = match transfer.try_reserve_all(limit, buffer.len()) {
            Some(grant) => (grant, buffer.len()),
            None => {
                ready!(transfer.poll_chunk(&mut state.write_wait, limiter, buffer.len(), context))
            }
        };
        let result = Pin::new(io).poll_write(context, &buffer[..length]);
        // A writer that is not ready holds no permits.
        let byte_count = if let Poll::Ready(Ok(byte_count)) = result { byte_count } else { 0 };
        transfer.record_bytes(byte_count);
        settle_grant(limit, &grant, byte_count as u64);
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
