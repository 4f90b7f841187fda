// The page's data. Only the type checker reads this file.

/** What `patch` draws. */
type View = string | false | null | undefined | ViewElement;
type ViewElement = [tag: string, attributes: Record<string, unknown>, ...children: View[]];

interface Chat {
  id: string;
  title: string;
  updated: number;
  /** The last message of the branch that was shown last. */
  leaf: string;
}

interface Attachment {
  name: string;
  text?: string;
  image?: Blob;
}

interface MessageBase {
  id: string;
  chat: string;
  /** Empty for a chat's first question. Messages with one parent are branches. */
  parent: string;
  created: number;
}

interface Question extends MessageBase {
  role: "user";
  text: string;
  attachments: Attachment[];
}

/** The `chat_format` of /props. */
type Markup = { thought: { start: string; end: string } | null; wrappers: string[] } | null;

interface Reply extends MessageBase {
  role: "assistant";
  model: string;
  job: string;
  /** `stopping` until the service has taken the cancel; `lost` if it does not know the job. */
  state: "running" | "lost" | "stopping" | "failed" | "stopped" | "done";
  /** The model's output, with its thought and markup. */
  raw: string;
  tokens: number;
  promptTokens: number;
  contextLimit: number;
  /** How many of the chat's first turns the model was not sent. */
  skip: number;
  markup: Markup;
  /** The prompt has opened a thought. */
  thinking: boolean;
  /** Null for Markdown. Otherwise a grammar or schema shaped the answer, which is shown as code in this language. */
  language: string | null;
  error?: string;
  result?: { finish_reason: string; timings: Record<string, number> };
  /** The blocks of the answer when it had this length, so that a chat opens without the service. */
  rendered?: { length: number; blocks: View[] };
}

type Message = Question | Reply;

interface Archive {
  chats: Chat[];
  messages: Message[];
}

interface Progress {
  processed: number;
  total: number;
  cached: number;
  elapsed_ms: number;
  workers: number;
}

interface Job {
  id: string;
  status: string;
  model: string;
  priority: string;
  created: number;
  worker: string | null;
  parked: boolean;
  queue_position: number | null;
  blocked: string | null;
  progress: Progress | null;
  usage: { prompt_tokens: number; completion_tokens: number };
  tenant?: string;
}

/** What is known of a reply under way, and is not stored. */
interface Wait {
  job?: Job;
  progress?: Progress;
  /** The first progress of the present number of workers. */
  since?: Progress;
  broken?: boolean;
}

interface Model {
  id: string;
  max_model_len: number;
  constraint: string | null;
  architecture: { input_modalities: string[]; output_modalities: string[] };
  state: string;
}

interface FleetWorker {
  name: string;
  model: string;
  slots: number;
  running: number;
  parked: number;
  context_limit: number;
  draining: boolean;
  helping: boolean;
  store: { kind: string; used_bytes: number; size_bytes: number; hit_tokens: number; fault: string } | null;
}

interface Fleet {
  workers: FleetWorker[];
  models: { name: string; state: string; jobs: number }[];
  queues: { model: string; priority: string; queued: number; running: number; parked: number }[];
  tenants: { name: string; weight: number; running: number; queued: number; share: number }[];
  totals: { prompt_tokens: number; completion_tokens: number };
}

interface Usage {
  day: string;
  tenant: string;
  requests: number;
  prompt_tokens: number;
  cached_tokens: number;
  completion_tokens: number;
}

/** Something to say about a setting, and where in its text. */
interface Remark {
  message: string;
  offset?: number;
}
