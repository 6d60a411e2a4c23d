use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::http::engine::admission::AdmissionDetails;

pin_project_lite::pin_project! {
    /// The inner service's body, or the layer's own. A request counts as in flight until it ends or is dropped.
    ///
    /// ```
    /// type Limited = http::Response<atomic_limiter::http::ResponseBody<axum::body::Body>>;
    /// ```
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        attachment: Option<Attachment>,
    }
}

/// Boxed, since every response is moved several times and few have one.
enum Attachment {
    Own(Box<Bytes>),
    Admission(Box<AdmissionDetails>),
}

impl<B> ResponseBody<B> {
    #[inline(always)]
    pub(super) fn from_inner(body: B, details: Option<Box<AdmissionDetails>>) -> Self {
        Self { inner: Some(body), attachment: details.map(Attachment::Admission) }
    }

    pub(super) fn from_bytes(bytes: Bytes) -> Self {
        Self {
            inner: None,
            attachment: (!bytes.is_empty()).then(|| Attachment::Own(Box::new(bytes))),
        }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::from_bytes(Bytes::new())
    }
}

impl<B: fmt::Debug> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").field("inner", &self.inner).finish_non_exhaustive()
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        let Some(mut inner) = this.inner.as_pin_mut() else {
            return Poll::Ready(match this.attachment.take() {
                Some(Attachment::Own(bytes)) => Some(Ok(Frame::data(*bytes))),
                _ => None,
            });
        };
        let frame = ready!(inner.as_mut().poll_frame(context));
        if let Some(Attachment::Admission(details)) = this.attachment {
            let received = frame.as_ref().and_then(|frame| frame.as_ref().ok());
            let trailers = received.and_then(Frame::trailers_ref);
            if received.is_none() || trailers.is_some() || inner.is_end_stream() {
                trailers.into_iter().for_each(|trailers| details.read_trailers(trailers));
                *this.attachment = None;
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.attachment.is_none(), Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.inner, &self.attachment) {
            (Some(inner), _) => inner.size_hint(),
            (None, Some(Attachment::Own(bytes))) => SizeHint::with_exact(bytes.len() as u64),
            (None, _) => SizeHint::with_exact(0),
        }
    }
}
