/** Asks the Jupyter server, which answers even while the kernel is busy. */

/** Nothing if it refuses or lacks the route, or if this is not Jupyter's own page, as in VS Code. */
export async function askServer(method: string, route: string): Promise<Response | null> {
  const config = document.getElementById("jupyter-config-data")?.textContent;
  if (!config) return null;
  const { baseUrl, token } = JSON.parse(config) as { baseUrl?: string; token?: string };
  const headers = new Headers();
  const xsrf = /(?:^|; )_xsrf=([^;]*)/.exec(document.cookie)?.[1];
  if (xsrf) headers.set("X-XSRFToken", xsrf);
  if (token) headers.set("Authorization", `token ${token}`);
  const response = await fetch(`${baseUrl ?? "/"}exo/api/${route}`, { method, headers }).catch(() => null);
  return response?.ok ? response : null;
}

/** Resolves to whether the server had it. It has not if the reply has ended, or the kernel runs its own Manager. */
export async function stopRequest(ticket: string): Promise<boolean> {
  const response = await askServer("DELETE", `requests/${encodeURIComponent(ticket)}`);
  const outcome = (await response?.json().catch(() => null)) as { cancelled: boolean } | null | undefined;
  return outcome?.cancelled ?? false;
}
