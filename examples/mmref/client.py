"""Ask a running server about an image: python client.py IMAGE [QUESTION]"""

import base64
import mimetypes
import os
import sys
from pathlib import Path

from openai import OpenAI

if len(sys.argv) < 2:
    sys.exit(__doc__)
image, question = Path(sys.argv[1]), " ".join(sys.argv[2:]) or "Describe this picture in one sentence."
url = f"data:{mimetypes.guess_type(image)[0]};base64,{base64.b64encode(image.read_bytes()).decode()}"

client = OpenAI(base_url=f"http://127.0.0.1:{os.getenv('PORT', '8000')}/v1", api_key=os.getenv("MMREF_API_KEY", "none"))
content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": content}],
    temperature=0,
    max_tokens=128,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
