//! Chat without HTTP, for `segno run`. It plans and reads a reply exactly as the chat routes do.

use std::sync::Arc;

use super::run::Run;
use super::{Service, chat};
use crate::engine::Finish;
use crate::error::Result;
use crate::media::Image;
use crate::text::chat::{Conversation, Message, ReplyPart};

pub struct LocalChat(Arc<Service>);

/// Messages, and the images that their markers stand for.
#[derive(Default)]
pub struct ChatInput {
    pub messages: Vec<Message>,
    pub images: Vec<Image>,
}

impl ChatInput {
    fn conversation(&self) -> Conversation {
        Conversation {
            messages: self.messages.clone(),
            inserts: self.images.iter().map(|image| image.tokens().to_vec()).collect(),
            ..Conversation::default()
        }
    }
}

impl LocalChat {
    pub fn new(service: Service) -> Self {
        Self(Arc::new(service))
    }

    pub fn context(&self) -> usize {
        self.0.engines.context()
    }

    pub fn most_reply_tokens(&self) -> Option<usize> {
        self.0.defaults.max_tokens
    }

    pub fn takes_images(&self) -> bool {
        self.0.engines.first().takes_images()
    }

    pub fn read_image(&self, file: &[u8]) -> Result<Image> {
        self.0.engines.first().read_image(file)
    }

    pub fn count_tokens(&self, input: &ChatInput) -> Result<usize> {
        chat::count_tokens(&self.0, input.conversation(), &self.0.defaults)
    }

    /// Hands each part of the reply to `show` as it comes. Dropping the future stops the work.
    pub async fn reply(&self, input: ChatInput, mut show: impl FnMut(ReplyPart) -> Result<()>) -> Result<Finish> {
        let settings = self.0.defaults.clone();
        let plan = chat::plan(&self.0, input.conversation(), &settings)?;
        let mut run = Run::start(&self.0, settings, plan, input.images)?;
        loop {
            let update = std::future::poll_fn(|context| run.poll(context)).await?;
            for part in update.parts {
                show(part)?;
            }
            if let Some(finish) = run.choices[0].finish.take() {
                return Ok(finish);
            }
        }
    }
}
