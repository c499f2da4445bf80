use bytes::Bytes;
use futures_util::{FutureExt, stream};
use gradhive_core::settings::WirePrecision;
use gradhive_model::floats::Floats;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use proptest::prelude::*;
use tonic::body::Body;
use tonic::{Code, Status};

use super::*;
use crate::proto::exchange_request::Header;
use crate::proto::{Chunk, ExchangeRequest};
use crate::{CHUNK_BYTES, Payload, Values};

fn header() -> Header {
    Header { generation: 7, ..Header::default() }
}

fn request(chunks: Vec<Chunk>) -> Outbound {
    Outbound::new(&header(), chunks.into_iter().map(Ok))
}

fn bytes_of(frames: Outbound) -> Bytes {
    frames.into_body().collect().now_or_never().unwrap().unwrap().to_bytes()
}

fn in_frames(bytes: &[u8], len: usize) -> Body {
    let frame = |part| Ok::<_, Status>(Frame::data(Bytes::copy_from_slice(part)));
    Body::new(StreamBody::new(stream::iter(bytes.chunks(len).map(frame).collect::<Vec<_>>())))
}

fn read_all(messages: &mut Inbound) -> Result<Vec<ExchangeRequest>, Status> {
    std::iter::from_fn(|| messages.next().now_or_never().unwrap().transpose()).collect()
}

fn chunks(messages: Vec<ExchangeRequest>) -> impl Iterator<Item = Chunk> {
    messages.into_iter().filter_map(|message| message.chunk)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_payload_arrives_whole_however_it_is_cut(
        parts in prop::collection::vec((0..4usize, prop_oneof![0..40usize, 8000..8400usize, Just(CHUNK_BYTES + 3)]), 0..5),
        frame_len in 100..70_000usize,
        taken in 1..9000usize,
    ) {
        let (mut sent, mut all) = (Payload::default(), Vec::new());
        for (kind, len) in parts {
            // Whole numbers below 127 are exact in bfloat16 and in int8.
            let numbers = (sent.values.len()..).take(len).map(|n| (n % 113) as u64);
            let values: Vec<f32> = numbers.clone().map(|n| n as f32).collect();
            if kind == 0 {
                sent.ids.extend(numbers.clone());
                all.push(Chunk::of_ids(numbers.collect()));
            } else {
                sent.values.extend(&values);
                let precision = [WirePrecision::Float32, WirePrecision::Bf16, WirePrecision::Int8][kind - 1];
                all.push(Chunk::of_weights(Floats::new(values), precision, 1 + taken % 20));
            }
        }
        let twice = bytes_of(request(all)).repeat(2);
        let mut inbound = Inbound::new(in_frames(&twice, frame_len));
        let messages = read_all(&mut inbound).unwrap();
        prop_assert!(inbound.resume().now_or_never().unwrap().unwrap());
        prop_assert!(read_all(&mut inbound).unwrap() == messages);
        prop_assert!(!inbound.resume().now_or_never().unwrap().unwrap());
        prop_assert_eq!(&messages[0].header, &Some(header()));

        let (mut payload, mut values) = (Payload::default(), Values::default());
        for chunk in chunks(messages) {
            payload.add(&chunk).unwrap();
            values.add(chunk).unwrap();
        }
        let mut moved = vec![-1.0; values.count()];
        moved.chunks_mut(taken).for_each(|target| values.take(target));
        prop_assert!(payload == sent && moved == sent.values);
    }

    #[test]
    fn damaged_bytes_give_messages_or_an_error_and_a_cut_one_is_never_taken_for_whole(
        place in 0..100usize, byte: u8, frame_len in 1..9usize,
    ) {
        let whole = bytes_of(request(vec![Chunk::of_ids(vec![1, 2, 3])]));
        let (mut damaged, place) = (whole.to_vec(), place % whole.len());
        damaged[place] = byte;
        let read = |bytes: &[u8]| read_all(&mut Inbound::new(in_frames(bytes, frame_len)));
        prop_assert!(read(&damaged).map_or(true, |messages| messages.len() <= 2));
        prop_assert!(read(&whole[..place]).map_or(true, |messages| chunks(messages).count() == 0));
    }
}

#[test]
fn a_large_tensor_is_neither_copied_in_sending_nor_in_receiving() {
    let values = Floats::new(vec![1.0; 100_000]);
    let chunk = Chunk::of_values(values.clone());
    let body = request(vec![chunk]).into_body();
    let received = chunks(read_all(&mut Inbound::new(body)).unwrap()).next().unwrap();
    assert_eq!(received.values.as_ptr(), values.as_ptr().cast());
}

#[test]
fn an_error_in_the_middle_of_a_response_is_its_status() {
    let items =
        [Ok(Chunk::of_ids(vec![1])), Err(Status::aborted("gone")), Ok(Chunk::of_ids(vec![2]))];
    let response = callee::respond(stream::iter(Outbound::new(&header(), items.into_iter())));
    let mut messages = Inbound::new(response.into_body());
    assert_eq!(chunks(read_all(&mut messages).unwrap()).count(), 1);
    assert!(!messages.has_seen_last());
    assert_eq!(messages.status().unwrap().code(), Code::Aborted);
}

#[test]
fn a_reply_that_is_cut_anywhere_is_to_be_asked_for_again() {
    let chunks = [1.0, 2.0].map(|value| Ok(Chunk::of_values(Floats::new([value]))));
    let header = crate::proto::exchange_response::Header::default();
    let whole = bytes_of(Outbound::new(&header, chunks.into_iter()));
    let read = |len| {
        let mut messages = Inbound::new(in_frames(&whole[..len], 3));
        let reply = caller::read_reply(&mut messages).now_or_never().unwrap();
        reply.map(|reply| reply.values.count()).map_err(|status| status.code())
    };
    assert!((0..whole.len()).all(|len| read(len) == Err(Code::Unavailable)));
    assert_eq!(read(whole.len()), Ok(2));
}

#[test]
fn bf16_rounds_to_the_nearest_and_ties_to_even() {
    let step = 2f32.powi(-7);
    let sent = [0.49, 0.5, 0.51, 1.5].map(|part| 1.0 + part * step);
    let mut received = Payload::default();
    received.add(&Chunk::of_weights(Floats::new(sent), WirePrecision::Bf16, 1)).unwrap();
    assert_eq!(received.values, [0.0, 0.0, 1.0, 2.0].map(|steps| 1.0 + steps * step));
}
