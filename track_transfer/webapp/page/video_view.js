// One class at a time: the tracks of each of its videos, and its best mined clusters.

const VIDEOS_PER_PAGE = 40;
const videoView = { label: data.classes[0]?.name, selection: null };

const listClassVideos = () => data.videos.filter(({ label }) => label === videoView.label);
const getSelectedVideo = () =>
  videoView.selection?.label === videoView.label ? videoView.selection : listClassVideos()[0];

function jumpToVideo(video) {
  setView("videos");
  Object.assign(videoView, { label: video.label, selection: video });
}

function stepVideo(step) {
  const videos = listClassVideos();
  videoView.selection = videos[clamp(videos.indexOf(getSelectedVideo()) + step, 0, videos.length - 1)];
}

function setVideoRejected(video, rejected) {
  if (!video?.digest || rejected === isVideoRejected(video)) return;
  const restoreView = () => jumpToVideo(video);
  commitChanges([[VIDEO_KIND, video, { rejected }]], { onUndo: restoreView, onRedo: restoreView });
}

function createVideoCard(video, isSelected) {
  const isRejected = isVideoRejected(video);
  const reason = isRejected ? "rejected in review" : video.rejection;
  return html(
    "article",
    {
      class: `video ${isSelected ? "selected" : ""} ${reason ? "rejected" : ""}`,
      onclick: () => {
        videoView.selection = video;
      },
    },
    html(
      "div",
      { class: "heading" },
      html("b", {}, video.name),
      html("span", { class: `status ${reason ? "poor" : ""}` }, reason ? `Not used: ${reason}` : "Used"),
      video.digest &&
        html("button", { onclick: () => setVideoRejected(video, !isRejected) }, isRejected ? "Restore" : "Reject"),
    ),
    html(
      "div",
      { class: "strip" },
      video.strip.map((frameIndex) =>
        html("figure", {}, createFrameThumbnail(video, frameIndex), html("figcaption", {}, `frame ${frameIndex}`)),
      ),
    ),
  );
}

function createClusterRow(members) {
  return html(
    "div",
    { class: "cluster" },
    members.map(([name, box]) => {
      const image = imagesByName.get(name);
      return html(
        "figure",
        { title: name, onclick: () => jumpToImage(image) },
        createThumbnail(getImageUrl("photos", image), image.size, [], denormalizeBox(box, image.size)),
      );
    }),
  );
}

function renderVideoView() {
  const { label } = videoView;
  const videos = listClassVideos();
  const selection = getSelectedVideo();
  const first = Math.max(0, Math.floor(videos.indexOf(selection) / VIDEOS_PER_PAGE) * VIDEOS_PER_PAGE);
  const createPageButton = (text, video) =>
    video &&
    html(
      "button",
      {
        onclick: () => {
          videoView.selection = video;
        },
      },
      text,
    );
  const previousCard = $("videos").querySelector(".selected");
  renderClassOptions($("video-class"), label);
  renderChildren($("videos"), [label, selection, decisionVersion], () => [
    html("h2", {}, formatCount(videos.length, "video")),
    html(
      "p",
      { class: "muted" },
      "Reject a video whose boxes follow the wrong thing. The next tt transfer leaves it out.",
    ),
    videos.slice(first, first + VIDEOS_PER_PAGE).map((video) => createVideoCard(video, video === selection)),
    createPageButton("Previous videos", videos[first - 1]),
    createPageButton("More videos", videos[first + VIDEOS_PER_PAGE]),
  ]);
  renderChildren($("clusters"), [label], () => [
    html("h2", {}, "Top mined clusters"),
    html("p", { class: "muted" }, "Regions that look alike and are typical of this tag. Click one to see its image."),
    findClass(label).clusters.map(createClusterRow),
  ]);
  const card = $("videos").querySelector(".selected");
  if (card !== previousCard) card?.scrollIntoView({ block: "nearest" });
}
