//! ateapi's messages, written out apart from the adapter's.

use axum::body::Body;
use http::{HeaderMap, HeaderName, Response};
use http_body_util::BodyExt;
use prost::{Message, encoding};
use tonic::Code;

use crate::server::Answer;

#[derive(Message)]
pub struct ActorRequest {
    #[prost(message, tag = "1")]
    pub actor: Option<ObjectRef>,
    #[prost(message, tag = "2")]
    pub options: Option<Options>,
}

#[derive(Message)]
pub struct ObjectRef {
    #[prost(string, tag = "1")]
    pub atespace: String,
    #[prost(string, tag = "2")]
    pub name: String,
}

/// Those of SuspendActor and of ListActors.
#[derive(Message)]
pub struct Options {
    /// The mode, or the size of a page.
    #[prost(int32, tag = "1")]
    pub number: i32,
    #[prost(string, tag = "2")]
    pub page_token: String,
}

pub fn number(field: u32, value: i32) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoding::int32::encode(field, &value, &mut bytes);
    bytes
}

pub fn nested(field: u32, value: Vec<u8>) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoding::bytes::encode(field, &value, &mut bytes);
    bytes
}

pub fn grpc_response(result: Result<Vec<u8>, Code>) -> Answer {
    let status = HeaderName::from_static("grpc-status");
    let response = Response::builder().header("content-type", "application/grpc");
    let response = match result {
        Err(code) => response.header(status, code as i32).body(Body::empty()),
        Ok(message) => {
            let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
            let trailers = HeaderMap::from_iter([(status, 0.into())]);
            response.body(Body::new(Body::from(frame).with_trailers(async { Some(Ok(trailers)) })))
        }
    };
    response.ok()
}
