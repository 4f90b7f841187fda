"""The workloads of bench/speculation.py: ten requests each, written for it before any tuning."""

from typing import Any

_LETTER = """Dear Mr Alvarez,

Thank you for your order of twelve oak chairs. They will leave our workshop on Monday and should reach you within five \
working days. The driver will call an hour before he arrives. If any chair is damaged, please send us a photograph and \
we will replace it at no cost.

Kind regards,
Helen Marsh"""
_MINUTES = """The committee met on Tuesday in the small hall. Anna reported that the roof still leaks above the stage \
and that two builders have sent quotes. Peter proposed that the spring concert be moved to the church, and this was \
agreed. The treasurer said that ticket sales were higher than last year. The next meeting is on Tuesday the ninth."""
_RECIPE = """Melt the butter in a wide pan and cook the onions slowly until they are soft. Add the rice and stir for \
two minutes. Pour in the stock a ladle at a time, waiting until each is absorbed. When the rice is tender, take the \
pan off the heat, beat in the cheese and a little more butter, and leave it to rest before serving."""
_TYPOS = """The libary opens at nine and closes at six on weekdays. Members may borow up to eight books for three \
weeks. Books that are returned late cost ten cents a day. The reading room on the second floor is resreved for quiet \
study, and food is not allowed there. Children under twelve must come with an adult."""
_STORY = """Tom woke before dawn and walked down to the harbour. The boats were still tied up, and the gulls were \
asleep on the roofs. Tom sat on the wall and waited for his uncle, who had promised to take him past the lighthouse. \
When the sun rose, Tom saw a red sail coming round the point, and he knew that he was too late."""
_PYTHON = """def summarise(items):
    total = 0
    largest = None
    for item in items:
        if item.price is None:
            continue
        total += item.price * item.count
        if largest is None or item.price > largest.price:
            largest = item
    return {"total": total, "largest": largest}"""
_JAVASCRIPT = """function loadUser(id, callback) {
  var url = "/api/users/" + id;
  var request = new XMLHttpRequest();
  request.open("GET", url);
  request.onload = function () {
    var user = JSON.parse(request.responseText);
    callback(user);
  };
  request.send();
}"""
_SQL = """SELECT customers.name, COUNT(orders.id) AS order_count, SUM(orders.amount) AS spent
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.created_at >= '2023-01-01'
GROUP BY customers.name
HAVING COUNT(orders.id) > 3
ORDER BY spent DESC
LIMIT 10;"""
_C = """int find(const int *values, int count, int wanted) {
    int low = 0, high = count;
    while (low < high) {
        int mid = low + (high - low) / 2;
        if (values[mid] == wanted) return mid;
        if (values[mid] < wanted) low = mid + 1;
        else high = mid;
    }
    return -1;
}"""
_YAML = """services:
  web:
    image: shop/web:1.4
    ports:
      - "8000:8000"
    environment:
      DATABASE_HOST: db
      LOG_LEVEL: info
  db:
    image: postgres:15
    volumes:
      - data:/var/lib/postgresql/data"""

_REWRITES = [
    ("Repeat this letter, with Friday in place of Monday.", _LETTER),
    ("Repeat these minutes, with Thursday in place of Tuesday.", _MINUTES),
    ("Repeat this recipe, with oil in place of butter.", _RECIPE),
    ("Correct the spelling mistakes in this text and change nothing else.", _TYPOS),
    ("Repeat this story, with the name Sam in place of Tom.", _STORY),
    ("Rename the variable total to cost in this function. Give the whole function.", _PYTHON),
    ("Replace var with const in this function. Give the whole function.", _JAVASCRIPT),
    ("Change the year in this query to 2024 and the limit to 20. Give the whole query.", _SQL),
    ("Rename mid to middle in this function. Give the whole function.", _C),
    ("Set the log level in this file to debug. Give the whole file.", _YAML),
]

_PROSE = [
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain why the sky is blue.",
    "What should I think about before adopting a dog?",
    "Describe a market in a southern town on a summer morning.",
    "How did the printing press change Europe?",
    "Write a friendly email that invites a colleague to a picnic.",
    "What is the difference between weather and climate?",
    "Give me advice on learning a language as an adult.",
    "Write a review of an imaginary film about a chess player.",
    "Why do people enjoy music?",
]


def _record(**fields: Any) -> dict[str, Any]:
    properties = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in fields.items()}
    return {"type": "object", "properties": properties, "required": list(fields), "additionalProperties": False}


def _list(items: dict[str, Any], count: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": count, "maxItems": count}


_TEXT = {"type": "string"}
_SCHEMAS = [
    ("Invent a customer.", _record(first_name="string", last_name="string", age="integer", email_address="string")),
    ("Describe the novel Moby-Dick.", _record(title="string", author="string", year="integer", themes=_list(_TEXT, 3))),
    ("List four European capitals.", _list(_record(city="string", country="string", population="integer"), 4)),
    (
        "Classify this review: 'The soup was cold, but the staff were kind.'",
        _record(sentiment={"enum": ["positive", "negative", "mixed"]}, confidence="number", reason="string"),
    ),
    (
        "Extract the booking: Maria Keller wants a double room in Lisbon from 3 May for four nights.",
        _record(guest_name="string", room_type="string", city="string", arrival_date="string", nights="integer"),
    ),
    (
        "Give a recipe for pancakes.",
        _record(name="string", ingredients=_list(_record(item="string", amount="string"), 4), minutes="integer"),
    ),
    (
        "Invent a weather report for Oslo.",
        _record(location="string", temperature_celsius="number", wind_speed="number", is_raining="boolean"),
    ),
    (
        "Plan three tasks for moving house.",
        _list(_record(task="string", priority={"enum": ["low", "medium", "high"]}, done="boolean"), 3),
    ),
    (
        "Invent a company.",
        _record(company_name="string", founded="integer", address=_record(street="string", city="string")),
    ),
    (
        "Invent a product for a camping shop.",
        _record(product_name="string", description="string", price="number", in_stock="boolean"),
    ),
]

# Each request is a question, and the schema of its answer or None.
WORKLOADS: dict[str, list[tuple[str, dict[str, Any] | None]]] = {
    "rewrite": [(f"{task}\n\n{text}", None) for task, text in _REWRITES],
    "json": [(f"{task} Answer in JSON.", schema) for task, schema in _SCHEMAS],
    "prose": [(task, None) for task in _PROSE],
}
