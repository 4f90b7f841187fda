"""What a person does on the page, and where they look."""

from playwright.sync_api import expect

DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True}
DEVICES = {"desktop": DESKTOP, "phone": PHONE}


class User:
    def __init__(self, context, url):
        self.page = context.new_page()
        self.page.goto(url)
        self.draft = self.page.locator("#draft")
        self.chats = self.page.locator(".chat-row a")
        self.questions = self.page.locator(".bubble")
        self.answers = self.page.locator(".answer")
        self.reply = self.page.locator(".assistant").last
        self.answer = self.reply.locator(".answer")
        self.figures = self.reply.locator(".figures")
        self.notice = self.page.locator("#notice")
        self.toast = self.page.locator("#toast")
        self.trouble = self.page.locator("#trouble")

    def second_tab(self):
        return User(self.page.context, self.page.url)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def say(self, text):
        self.draft.fill(text)
        self.draft.press("Control+Enter")

    def chat(self, text):
        """Says it, and waits for the whole reply."""
        turns = self.answers.count()
        self.say(text)
        expect(self.answers).to_have_count(turns + 1)
        self.await_end()

    def await_end(self):
        expect(self.figures).to_contain_text("tokens/s")

    def open_panel(self, name):
        if self.page.locator(f"#{name}-panel").is_hidden():
            self.page.locator(f"#toggle-{name}").click()

    def go_to(self, link):
        self.open_panel("chats")
        self.page.locator("#chats-panel").get_by_role("link", name=link).click()

    def new_chat(self):
        self.go_to("New chat")
        expect(self.answers).to_have_count(0)

    def field(self, name):
        return self.page.locator(f"#settings [name={name}]")

    def set(self, **values):
        self.open_panel("settings")
        for name, value in values.items():
            if self.field(name).is_hidden():
                self.page.locator(f"details:has([name={name}]) > summary").click()
            self.field(name).fill(value)
        self.button("Close settings").click()

    def attach(self, name, content, kind="text/plain"):
        expect(self.page.locator("#model")).not_to_have_value("")
        self.page.locator("#attach-file").set_input_files({"name": name, "mimeType": kind, "buffer": content})

    def attach_from_disk(self, path):
        """For a large file, which Playwright would be slow to hand to the page."""
        expect(self.page.locator("#model")).not_to_have_value("")
        self.page.locator("#attach-file").set_input_files(path)
        expect(self.page.locator("#attached li")).to_be_visible()

    def import_chats(self, content):
        expect(self.page.locator("#model")).not_to_have_value("")
        file = {"name": "chats.json", "mimeType": "application/json", "buffer": content}
        self.page.locator("#import-file").set_input_files(file)

    def download(self, button):
        with self.page.expect_download() as event:
            self.button(button).click()
        return event.value.path()

    def until(self, expression):
        """Playwright's own wait for an expression needs `eval`, which the page's policy forbids."""
        return self.page.wait_for_function(f"() => {expression}")

    def stored(self):
        return self.page.evaluate("async () => (await import('./web/chats/store.js')).read()")
