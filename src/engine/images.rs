//! Images are encoded on a thread of their own, one at a time, while the sequences that need none go on.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use super::command::Command;
use super::generation::Generation;
use crate::Token;
use crate::error::{Error, Result};
use crate::media::{Encoder, Image};
use crate::models::MEDIA;
use crate::program::{InputRows, Step};
use crate::sched::{RequestId, Scheduler, SequenceId};

/// The embeddings of this many images are kept for when the text before an image changes, within so many floats.
const REMEMBERED: usize = 16;
const REMEMBERED_FLOATS: usize = 64 << 20;

type Requests = HashMap<RequestId, Generation>;

pub struct ImageQueue {
    /// Absent only while it is dropped.
    thread: Option<(Sender<Image>, JoinHandle<()>)>,
    is_busy: bool,
    /// The latest first.
    recent: VecDeque<(Vec<Token>, Arc<[f32]>)>,
    /// The image that each sequence is computing.
    in_hand: HashMap<SequenceId, Arc<[f32]>>,
    /// How many images have been encoded.
    pub encoded: u64,
}

impl ImageQueue {
    /// Each result comes back as a [`Command::Encoded`].
    pub fn start(mut encoder: Encoder, commands: Sender<Command>) -> Result<Self> {
        let (images, inbox) = mpsc::channel::<Image>();
        let run = move || {
            for image in inbox {
                let outcome = catch_unwind(AssertUnwindSafe(|| encoder.encode(&image)));
                let result = outcome.unwrap_or_else(|_| Err(Error::system("the encoder has crashed")));
                let _ = commands.send(Command::Encoded(image, result));
            }
        };
        let thread = std::thread::Builder::new().name("images".into()).spawn(run);
        let thread = thread.map_err(|error| Error::system(format_args!("cannot start a thread: {error}")))?;
        Ok(Self {
            thread: Some((images, thread)),
            is_busy: false,
            recent: VecDeque::new(),
            in_hand: HashMap::new(),
            encoded: 0,
        })
    }

    /// Lets the sequences go on whose image is known, and says whether there were any. The oldest other one's is begun.
    pub fn supply(&mut self, sched: &mut Scheduler, requests: &Requests) -> bool {
        self.in_hand.retain(|id, _| requests.contains_key(&id.request));
        let mut has_supplied = false;
        for (id, cell) in sched.awaiting_images() {
            let (cells, image) =
                requests[&id.request].images.at(cell).expect("a request brings the images of its prompt");
            let known = self.recent.iter().position(|(media, _)| media == image.media());
            if let Some(entry) = known.and_then(|index| self.recent.remove(index)) {
                self.in_hand.insert(id, entry.1.clone());
                self.recent.push_front(entry);
                sched.supply_image(id, cells.clone());
                has_supplied = true;
            } else if let Some((images, _)) = self.thread.as_ref().filter(|_| !self.is_busy) {
                self.is_busy = images.send(image.clone()).is_ok();
            }
        }
        has_supplied
    }

    /// Takes the thread's result. If that is a failure, returns the requests that wait for the image, each with its error.
    pub fn receive(
        &mut self,
        image: &Image,
        result: Result<Vec<f32>>,
        sched: &Scheduler,
        requests: &Requests,
    ) -> Vec<(RequestId, Error)> {
        self.is_busy = false;
        let embeddings = match result {
            Ok(embeddings) => embeddings,
            Err(cause) => {
                let error = Error::system(format_args!("cannot encode an image: {cause}"));
                tracing::error!("{error}");
                let is_same = |(_, own): &(_, Image)| own.media() == image.media();
                let waits =
                    |&(id, cell): &(SequenceId, usize)| requests[&id.request].images.at(cell).is_some_and(is_same);
                return sched
                    .awaiting_images()
                    .into_iter()
                    .filter(waits)
                    .map(|(id, _)| (id.request, error.clone()))
                    .collect();
            }
        };
        self.encoded += 1;
        self.recent.truncate(REMEMBERED - 1);
        while self.recent.iter().map(|(_, rows)| rows.len()).sum::<usize>()
            > REMEMBERED_FLOATS.saturating_sub(embeddings.len())
        {
            self.recent.pop_back();
        }
        self.recent.push_front((image.media().to_vec(), embeddings.into()));
        Vec::new()
    }

    /// Gives a step the rows of its media tokens, and the positions that follow from its sequences' images.
    pub fn fill(&mut self, step: &mut Step, sched: &Scheduler, requests: &Requests) {
        for (span, id) in step.spans.iter().zip(sched.in_flight()) {
            let images = &requests[&id.request].images;
            for (row, cell) in span.cells() {
                step.positions[row] = images.position(cell);
            }
            let Some((cells, _)) = images.at(span.start) else { continue };
            let embeddings = &self.in_hand[&id];
            let width = embeddings.len() / cells.len();
            let rows = embeddings[(span.start - cells.start) * width..][..span.rows.len() * width].to_vec();
            step.inputs.push(InputRows { name: MEDIA, first_row: span.rows.start, rows: Arc::new(rows) });
        }
    }
}

/// The encoder's memory is free once this is gone.
impl Drop for ImageQueue {
    fn drop(&mut self) {
        if let Some((images, thread)) = self.thread.take() {
            drop(images);
            let _ = thread.join();
        }
    }
}
